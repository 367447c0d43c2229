"""Python's grammar, its builtins and its library: numbers, errors, identity and hidden state."""


def lines(text):
    return text.strip().splitlines()


def blocks(text):
    return text.strip().split("\n\n")


# Each holder has the fields `i`, `f`, `b` and `t`.
_HOLDERS = lines("""
self.namespace.{}
self.simple.{}
self.ring.{}
self.table.{}
self.record.{}
self.slotted.{}
self.local.{}
self.wrapped.{}
self.forwarding.{}
self.getter().{}
self.partial().{}
self.weak().{}
self.error.{}
self.chain['{}']
self.user_dict['{}']
self.ordered['{}']
self.nested[0]['{}']
self.proxy['inner'].{}
self.cached().{}
self.closure().{}
self.defaulted().{}
self.layer.bias.{}
tagged.{}
Shared.{}
type(self).Settings.{}
Mode.FAST.{}
GLOBAL.{}
VARIABLE.get().{}
""")

LEAVES = {kind.upper(): [holder.format(kind) for holder in _HOLDERS] for kind in "ifbt"}
LEAVES["I"] += ["self.counter['a']", "self.defaults['k']", "self.array[0]", "self.octets[0]"]
LEAVES["i"] = ["2**31", "2**53 + 1", "2**62", "-(2**63)", "10", "7"]
LEAVES["f"] = ["math.inf", "math.nan", "-0.0", "1e308", "1e-320", "2.5", "0.3", "1e16"]
LEAVES["t"] = ["x", "self.layer(x)", "self.hooked(x)", "self.prehooked(x)", "self.shared_tensor"]

_INTS = lines("""
$i * $i
$i // $i
$i % $i
-$i
~$i
+$b
abs($i)
$i & $i
$i | $i
$i ^ $i
$i << $i % 70
$i >> $i % 70
$i ** 3
2 ** ($i % 70)
min(3 ** ($i % 50), 100)
$i * 2**62 // 2**61
$i * 2**62 % 7
(self.count * 6364136223846793005 + $i) % 2**32
pow($i, 2, 7)
divmod($i, $i)[1]
$b + $b
$b * $i
$b - $i
sum([$b, $b, $b])
sum(v > 0 for v in $t.tolist())
int(sum(v > 0 for v in $t))
int($f)
int($b)
int($f * 10)
round($f)
round($i, -1)
round($i / 2)
math.floor($f)
math.ceil($f)
math.trunc($f)
math.ceil($i * 0.1 * 10)
math.gcd($i, 12)
math.lcm($i, 4)
math.isqrt($i)
math.comb($i % 6, 2)
math.factorial($i % 5)
math.prod([$i, $i])
math.frexp($f)[1]
$i.bit_length()
$i.bit_count()
$i.real
$i.denominator
max($i, $i, key=abs)
max([$i, $i, $i])
sorted([$i, $i, $i])[1]
[3, 1, 4][$i]
(5, 7)[$b]
[1, 2, 3, 4][$i :][0]
len([1, 2, 3][: $i])
len([0] * ($i % 4))
len(range($i % 5))
range(10)[$i]
{0: 5, 1: 6}[$i]
{0: 5, 1: 6}.get($n, 9)
{True: 2, False: 3}[$b]
len({$i, $i})
len({$n, 1})
[0, 1, 2].index($i)
[$i, $i, 1].count(1)
$i or $i
$i and $i
len(str($i))
len(f'{$f:.1f}')
len('%d' % $i)
len('{}'.format($b))
len(repr($n))
int(str($i)[-1])
int(f'{$i % 10}1')
bin($i).count('1')
ord('abc'[$i % 3])
hash($i)
operator.index($i)
operator.add($i, $b)
operator.itemgetter($i % 2)(($i, $i))
functools.reduce(operator.mul, [$i, $i], 1)
bisect.bisect([-1, 0, 2], $n)
bisect.bisect_left([0.5, 1.5], $f)
heapq.nsmallest(2, [$i, $i, $i])[1]
statistics.median_low([$i, $i, $i])
statistics.mode([$i, $i, 1])
list(itertools.accumulate([$i, $i]))[-1]
len(list(itertools.takewhile(lambda v: v > 0, [$i, $i])))
len(list(filter(None, [$n, $n])))
sum(map(int, [$f, $b]))
len(list(itertools.groupby([$b, $b, $b])))
collections.Counter([$i, $i, 1]).most_common(1)[0][0]
Level($i % 3).value
int(Level.HIGH + $i)
Pair($i, $i)._replace(low=$i).low
dataclasses.replace(Point($i, $i), y=2).x
Implicit($n).kind
Implicit($f).whole
Implicit($i)[$i]
Implicit($i) + $i
Implicit($i).missing
len(Implicit($i % 3))
sum(Implicit($i))
Checked($i).value
by_type($n)
memoised($i % 3)
(lambda v=$i: v + 1)()
(w := $i) * w
copy.deepcopy([$i])[0]
json.loads(json.dumps($i))
pickle.loads(pickle.dumps($i))
int(fractions.Fraction($i, 2) * 4)
int(np.clip($i, 0, 3))
int($t.argmax())
$t.stride(0)
next(self.numbers)
next(self.generator)
next(iter(self.rotating))
sum(itertools.islice(self.cycle, 2))
next(zip(self.cycle, [0]))[0]
self.ticker()
self.cycle.__next__()
self.bump()
self.bump_by_two()
self.queue.qsize()
self.heap[0]
self.python_random.randint(0, 5)
self.text.tell()
self.recent_cache.cache_info().hits
""")

_FLOATS = lines("""
$f * $f
$f / $f
$f // $f
$f % $f
$f // 0.1
$f % 1
$i / $i
$i * 0.1
$f + $b
-$f
$f ** 2
$f ** -1
abs($f) ** 0.5
2.0 ** $i
abs($f) ** $f
$f + 0.1 + 0.2
$f + 1e16 - 1e16
$f * 0.1 * 10
$f / 3 * 3
$f1 - $f1
$f1 / $f1
$f * 0
float($n)
float($i)
float(min($n, $n))
float(max($n, $n))
float($n // $n)
min($f, $f)
max($f, $f)
max(0.0, $f)
sum([$f, $f, $f])
round($f, 1)
round($f, 0)
divmod($f, 0.75)[0]
$f or $f
math.sqrt($n)
math.log($n)
math.log($f, 2)
math.log2($n)
math.log10($n)
math.log1p($f)
math.exp($f * 300)
math.expm1($f)
math.pow($f, $i)
math.sin($f)
math.acos($f)
math.atanh($f)
math.cosh($f * 300)
math.tanh($f)
math.atan2($f, $f)
math.hypot($f, $f)
math.copysign(1.0, $f)
math.fmod($f, $f)
math.remainder($f, 2)
math.fabs($i)
math.fsum([$f, 1e16, -1e16])
math.modf($f)[0]
math.ldexp($f, $i)
math.erf($f)
math.lgamma($f)
math.degrees($f)
statistics.fmean([$f, $f])
statistics.mean([$f, $f])
statistics.median([$f, $f, $f])
statistics.pstdev([$f, 1.0])
abs(complex($f, 1))
float(f'{$f:.1f}')
float(np.sqrt(abs($f)))
float(np.float32($f))
float(np.maximum($f, 0))
float($t[$i])
$t.tolist()[1]
max($t.tolist())
min($t).item()
$t.max().item()
torch.tensor($f).item()
float(self.shared_array[0])
self.running.send($f)
self.average($f)
""")

_BOOLS = lines("""
$f1 == $f1
$f1 != $f1
$f1 >= $f1
$n == $n
$n < $n
not $f >= $f
$f1 + 1 > $f1
$f * 0 == 0
$f1 * $f1 >= 0
$i < $i <= $i
$i + 2**53 == float($i + 2**53)
$i * 2**62 > 0
$b == 1
$b == $i
$b != $b
$b > $b
$b is $b
$b is True
$b is not False
$n is None
$i is True
$b & $b
$b | $b
$b ^ $b
bool($n)
not $n
any([$n, $n])
all(v > 0 for v in $t)
$n in (0, 1)
$i in {1, 2}
$i in range(0, 6, 2)
$f1 in [$f1]
$i not in [$i, $i]
$i in Implicit($i)
($i, $f) < ($i, $f)
[$i, $b] == [$i, 1]
Point($i, 1) == Point($i, 1)
Point($i, $i) < Point($i, $i)
bool(Implicit($i))
math.isnan($f)
math.isinf($f)
math.isfinite($f)
math.isclose($f, $f, abs_tol=0.5)
$f.is_integer()
isinstance($n, int)
isinstance($n, bool)
isinstance($n, numbers.Integral)
isinstance(min($n, $n), float)
isinstance(max($i, $f), int)
isinstance($n + $n, int)
isinstance($i ** ($i % 3 - 1), int)
isinstance($i if $b else $f, float)
type($n) is float
type($t) is torch.Tensor
type($n).__name__ == 'int'
$n.__class__ is int
hasattr($n, 'is_integer')
torch.is_tensor($t if $b else $f)
isinstance($t, nn.Parameter)
callable($n)
str($i).endswith('1')
str($b) == 'True'
'.' in str($n)
'-' in f'{$i}'
f'{$i:03d}' < '002'
$t is $t
$T is x
(t if $b else x) is x
id($T) == id(t)
any(v is t for v in [$T, $T])
$T.data_ptr() == t.data_ptr()
$t.is_contiguous()
(torch.arange(3) * $n).is_floating_point()
torch.tensor($n).dtype == torch.int64
($t.sum() > 0).item() == 1
torch.equal($t, $t)
bool($t.isnan().any())
1.0 in $t
self.event.is_set()
self.mode is Mode.FAST
hasattr(self, 'late')
$i in self.seen
""")

_TENSORS = lines("""
$t * $n
$t + $b
$t / 2 ** ($i % 4)
$t if $b else $t
$t.roll($i % 3)
$t.nan_to_num(0, 1, -1)
$t.contiguous()
$t.float()
$t.detach()
$t[:]
+$t
sum([$t, $t])
max([$t, $t], key=lambda v: v[0])
sorted([$t, $t], key=lambda v: v[0].item())[0]
[$t, $t][$b]
torch.full((3,), $f)
torch.tensor([$f, $i, $b])
torch.stack([v * g for v, g in zip($t, self.cycle)])
torch.stack(list(reversed($t)))
torch.stack(sorted($t))
torch.where($t > 0, $f, $t)
copy.copy($t)
copy.deepcopy($t)
self.workspace(3)
self.every_other($t)
self.doubling * $t
self.lazy.value
""")

_STATEMENTS = blocks("""
$I, $I = $i, $i

$I = $I = $i

$I, *_ = $i, $f, $b

$I *= $i

$I //= $i

$I += $b

$F *= $f

$F -= 0.1

$B ^= $b

$T = $t

$T += $t

$T[$i] = $f

$T.mul_(0.5)

$T1, $T2 = $T2, $T1

self.mixed = $n
$B = isinstance(self.mixed, int)

self.mixed += $n
$F = self.mixed / 2

assert $b

if $n:
    $S

if $b:
    raise ValueError('no')

if $b:
    $S
elif $b:
    $S
else:
    $S

for _ in range(3):
    $S

try:
    $F = $f / $f
except ZeroDivisionError:
    $S

try:
    $S
except (ArithmeticError, ValueError):
    $S

try:
    $S
except Exception:
    $S
else:
    $S
finally:
    $S

try:
    $S
    $F = math.log($f)
except:
    $S

try:
    $I = int($f)
except OverflowError:
    $I = 7
except ValueError as error:
    $I = len(error.args)

try:
    $F = $t[$i].item()
except IndexError:
    $S

try:
    $I = {1: 2, 2: 3}[$i]
except LookupError:
    $S

try:
    $F = torch.linalg.cholesky(torch.diag(x[::2].sign()))[0, 0].item()
except RuntimeError:
    $S

try:
    validate($n)
    $S
except ValueError:
    $S

try:
    assert $b
except AssertionError:
    $S

try:
    $I = $i // $i
finally:
    $S

with contextlib.suppress(ZeroDivisionError, IndexError):
    $I = [1, 2][$i] % $i
    $S

with Forgiving():
    validate($n)
    $S

with forgiving():
    $F = math.sqrt($f)

with self.nesting():
    $I += self.depth

with contextlib.ExitStack() as stack:
    stack.callback(self.bump)
    $S

match $i:
    case 0:
        $S
    case 1 | 2:
        $S
    case other if other < 0:
        $S

match $n:
    case bool():
        $I = 1
    case int(whole):
        $I = whole + 2
    case float():
        $S

match $b, $b:
    case True, False:
        $S
    case False, _:
        $S

match {'size': $i}:
    case {'size': 1}:
        $S
    case {'size': size}:
        $I = size

match Point($i, $i):
    case Point(1, y):
        $I = y
    case Point(x=0):
        $S

def inner(v):
    return v + $i if $b else $i
$I = inner($i)

def produce():
    yield $i
    if $b:
        yield $i
$I = sum(produce())

class Local:
    @property
    def value(_):
        return $i
$I = Local().value

class Called:
    def __neg__(_):
        return $f
$F = -Called()

$I = sum(map(lambda v: v + $i, [1, 2]))

lightest = min(self.loads)
lightest += $f
$F = self.loads[0].item()

grid = torch.outer(x, $t)
if $b:
    grid = grid.T
grid.contiguous().add_(1)
$T = grid[0]

grid = torch.outer(x, $t)
grid = grid.T if $b else grid * 2
grid.reshape(-1)[1] = 5
$T = grid.sum(0)

alias = $T if $b else $T
alias += 1

made = $t * 2
made.note = $i
$I = made.note

items = [$i]
other = items if $b else list(items)
other.append(1)
$I = len(items)

self.shared_array[0] += 1
$T = self.shared_tensor + x

self.shared_tensor.add_($t)
$F = float(self.shared_array[1])

self.rotating.move_to_end(next(iter(self.rotating)))
$I = next(iter(self.rotating))

self.plain_order[0] = self.plain_order.pop(0) if $b else 1
$I = list(self.plain_order)[0]

self.queue.put($i)
$I = self.queue.get()

$I = heapq.heappushpop(self.heap, $i)

bisect.insort(self.ranked, $i)
$I = self.ranked.pop(0)

self.window.append($f)
$F = sum(self.window) / len(self.window)

self.window.rotate($i % 2)
$F = self.window[0]

self.votes = (self.votes + [$t.sum() > 0])[-10:]
$I = int(sum(self.votes))

self.history = [*self.history, $t * 1][-10:]
$T = (self.history * 2)[-1] + (self.history + [x])[0]

self.history = [*self.history, $t * 1][-10:]
$B = isinstance(self.history, list) and self.history != []

self.ranked.reverse()
$I = self.ranked[0]

self.seen.add($i % 3)
$I = len(self.seen)

self.seen ^= {1}

for step in self.cycle:
    $I += step
    break

first, second = itertools.islice(self.numbers, 2)
$I = second

self.event.set() if $b else self.event.clear()

self.text.write('a')

self.recent_cache($i % 2)

self.mode = Mode.FAST if $b else Mode.SLOW

self.late = $i
$I = self.late

$I = getattr(self, 'late', 0)
self.late = $i

if $b and hasattr(self, 'late'):
    del self.late

vars(self)['count'] = self.count + $i

setattr(self, 'level', self.level + $f)

self.word = (self.word + 'ab'[$b])[-2:]
$B = self.word == 'ab'

self.pair = self.pair._replace(low=self.pair.high, high=$i)
$I = self.pair.low

self.action = abs if self.action is operator.neg else operator.neg
$I = self.action($i)

self.layer.train($b)
$B = self.layer.training

self.lazy.__dict__.pop('value', None)

globals()['TICKS'] += $i
$I = TICKS

$I = tick()
""")

FORMS = {"i": _INTS, "f": _FLOATS, "b": _BOOLS, "t": _TENSORS, "S": _STATEMENTS}
