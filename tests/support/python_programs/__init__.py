"""Random stateful programs that draw on Python itself, and not on what the tracer knows.

`plain`, `language` and `loops` hold the grammar, and `definitions` what its forms refer to.
`trees` grows and shrinks a program, `judging` runs one beside eager, and `__main__` runs many.

A form is source text with holes:

| `$i` `$f` `$b` `$t` | An int, a float, a bool, a tensor of three floats |
| `$n` | A number of any of those types |
| `$I` `$F` `$B` `$T` | A place that holds one, which can be assigned |
| `$S` `$J` | A statement, and one that may leave a loop |

Holes with the same digit after them, as in `$f1 != $f1`, get the same text.
"""
