"""Loops of run-time length, and small containers. `xs` has 1 to 12 rows, and `k` is 0 to 5."""

from python_programs.language import blocks, lines

LEAVES = {
    "i": ["k", "len(xs)", "len(self.events)", "len(self.tokens)"],
    "t": ["xs[0]", "xs[-1]", "xs.sum(0)"],
    "J": ["pass", "$S"],
}

_INTS = lines("""
sum(self.events)
self.events.count($i)
max(self.events, default=0)
min(self.events, key=abs, default=$i)
self.events[-1] if self.events else $i
self.events.index($i1) if $i1 in self.events else -1
sum(v for v in self.events if v > $i)
len([v for v in self.events if v % 2])
sorted(self.events)[len(self.events) // 2] if self.events else 0
collections.Counter(self.events)[$i]
self.tokens[-1] if self.tokens else 0
sum(self.tokens[-2:])
sum(self.ballots)
len(self.members)
self.ages.get($i % 5, 0)
sum(self.ages.values())
sum(track is not None for track in self.tracks)
sum(1 for row in xs if row[0] > 0)
sum(n * n for n in range(k))
len(xs[xs[:, 0] > 0])
2 ** math.ceil(math.log2(len(xs)))
math.gcd(len(xs), $i)
[4, 2, 7, 1, 8, 3][k]
""")

_FLOATS = lines("""
sum(self.scores)
max(self.scores)
sorted([$f, $f, $f, $f])[1]
sum(row[0].item() for row in xs)
max(row.sum().item() for row in xs)
sum(self.ballots) / max(len(self.ballots), 1)
sum(point.x for point in self.points) * 0.5
float(np.sqrt(len(xs)))
$f if self.best is None else self.best.sum().item()
""")

_BOOLS = lines("""
$i in self.events
$i % 5 in self.members
$i % 5 in self.ages
any(v > $i for v in self.events)
all(self.ballots)
any(row[0] > 1 for row in xs)
self.best is None
bool(self.tokens)
k > $i
""")

_TENSORS = lines("""
sum(self.frames, x)
torch.stack(list(self.frames)).sum(0) if self.frames else x * 1
torch.stack([row * $f for row in xs]).sum(0)
torch.stack([v if v > 0 else v * 0.5 for v in $t])
sum((track for track in self.tracks if track is not None), x)
x * 1 if self.best is None else self.best + x
getattr(self, f'gain{$i % 2}') * x
max(self.frames, key=lambda v: v[0].item()) * 1 if self.frames else x * 1
""")

_STATEMENTS = blocks("""
for row in xs:
    $T1 = $T1 * 0.5 + row
    $J

for n in range(k):
    $J
    $I += n

for n in range(len(xs) - 1, -1, -2):
    $F += xs[n, 0].item()
    $J

for n, row in enumerate(xs):
    if row[0] > 1:
        $I = n
        break
    $J
else:
    $S

for row, following in zip(xs, xs[1:]):
    $T = following - row
    $J

for n in itertools.count():
    if n >= k:
        break
    $J

for row in xs:
    for n in range($i % 3):
        $F += row[n].item()
        $J

for event in list(self.events):
    $I += event % 3
    $J

for frame in reversed(list(self.frames)):
    $T = frame + x
    $J

left = $i % 6
while left > 0:
    left -= 1
    $J
else:
    $S

rest = xs.abs().sum()
while True:
    rest = rest / 2
    if rest < 1:
        break
    $J

for row in xs:
    try:
        $I = 6 // int(row[0])
    except ZeroDivisionError:
        $J

found = None
for row in xs:
    if row[0] > $i and found is None:
        found = row * 2
$T = x * 1 if found is None else found

gathered = 0
for row in xs:
    gathered = gathered + row
$T = gathered

mass = 0
for row in xs:
    mass += row[1].item()
$F = mass / 2

out = []
for row in xs:
    out.append(row + $t)
$T = torch.stack(out).sum(0)

out = []
for row in xs:
    if row[0] > 0:
        out.append(row)
$I = len(torch.cat(out)) if out else 0

def search():
    for n, row in enumerate(xs):
        if row[2] > $f:
            return n
    return -1
$I = search()

self.events.append($i)

self.events.appendleft($i)

self.events.extend([$i, $i])

if self.events:
    $I = self.events.popleft()

while self.events and self.events[0] < $i:
    self.events.popleft()

value = $i
if value in self.events:
    self.events.remove(value)

if $b:
    self.events.clear()

self.ballots.append($b)

self.frames.append($t * 1)

self.tokens.append($i)
self.tokens = self.tokens[-6:]

self.tokens.append($i)
if len(self.tokens) > 4:
    $I = self.tokens.pop(0)

self.tokens = [v - 1 for v in self.tokens if v > 0]

self.scores = sorted([v + w for v in self.scores for w in ($f, $f)], reverse=True)[:2]

self.members.add($i % 5)

self.members.discard($i % 5)

key = $i % 5
self.ages[key] = self.ages.get(key, 0) + 1

$I = self.ages.pop($i % 5, 0)

self.ages = {key: age + 1 for key, age in self.ages.items() if age < 3}

self.points.append(Point($i, $i))

self.points = collections.deque((p for p in self.points if p.x > $i), maxlen=6)

for slot in range(3):
    if x[slot] > 0:
        self.tracks[slot] = x * 1 if self.tracks[slot] is None else self.tracks[slot] * 0.5 + x
    elif x[slot] < -1:
        self.tracks[slot] = None

self.tracks[$i % 4] = $t * 1 if $b else None

if self.best is None or $b:
    self.best = $t * 1

if $b:
    self.best = None

self.waiting = torch.cat([self.waiting, xs[:, 0]])
while len(self.waiting) >= 4:
    $F += self.waiting[:4].sum().item()
    self.waiting = self.waiting[2:]
""")

# A program that only reads a container gets the statement that fills it.
FILLERS = {
    "self.events": "self.events.append($i)",
    "self.ballots": "self.ballots.append($b)",
    "self.frames": "self.frames.append($t * 1)",
    "self.points": "self.points.append(Point($i, $i))",
    "self.tokens": "self.tokens.append($i)\nself.tokens = self.tokens[-6:]",
    "self.members": "self.members.add($i % 5)",
    "self.ages": "self.ages[$i % 5] = 1",
    "self.tracks": "self.tracks[$i % 4] = x * 1",
    "self.best": "if x[0] > 1:\n    self.best = $t * 1",
}

_JUMPS = ["$S", "$S", "if $b:\n    break", "if $b:\n    continue", "if $b:\n    $S\n    break"]
_JUMPS.append("if $b:\n    return RESULT")

FORMS = {"i": _INTS, "f": _FLOATS, "b": _BOOLS, "t": _TENSORS, "S": _STATEMENTS, "J": _JUMPS}
