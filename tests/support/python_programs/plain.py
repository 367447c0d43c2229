"""The forms that every program may use. The first of each kind is what shrinking ends with."""

LEAVES = {
    "i": ["1", "i", "i", "i", "self.count", "self.count", "0", "2", "3", "-2", "$I"],
    "f": ["0.5", "f", "f", "f", "self.level", "self.level", "0.1", "-1.5", "$F"],
    "b": ["True", "b", "b", "self.flag", "x[0].item() > 0", "$B"],
    "t": ["x * 1", "t", "t", "self.total", "$T"],
    "n": ["$i", "$f", "$b"],
    "I": ["i", "self.count", "self.count"],
    "F": ["f", "self.level", "self.level"],
    "B": ["b", "self.flag"],
    "T": ["t", "self.total"],
    "S": ["pass", "$I += 1", "$F += 0.5", "$B = not b", "$T = t + x"],
}

FORMS = {
    "i": ["$i + $i", "$i - $i", "$i * 2", "$i % 3", "$i // 2", "min($i, 4)", "$i if $b else $i"],
    "f": ["$f + $f", "$f * 0.5", "$f - $i", "$t.sum().item()", "abs($f)", "$f if $b else $f"],
    "b": ["$i > $i", "$i % 2 == 0", "$f < $f", "not $b", "$b and $b", "$b or $b"],
    "t": ["$t + $t", "$t * 0.5", "$t - $i", "$t * $f", "$t.flip(0)", "$t.clamp(-4, 4)"],
    "S": [
        "$I = $i",
        "$I += $i",
        "$F = $f",
        "$F += $f",
        "$B = $b",
        "$T = $t * 1",
        "if $b:\n    $S",
        "if $t.sum() > 0:\n    $S\nelse:\n    $S",
    ],
}
