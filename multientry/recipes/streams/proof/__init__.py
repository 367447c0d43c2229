"""Showing that the stages are right for signals of every length, and not just for the trials.

The model runs again, with sizes that carry a formula in the signal's length. What it asks of them
gives its *path*: the set of lengths at which it makes the same calls. z3 then names a length that
is on no path yet, and the model is compared with the stages there, until no length is left.

coverage.py   the way in: finding and checking each path
claims.py     what must hold of the calls' arguments and masks, all along a path
following.py  running the model with formulas for its sizes
sizes.py      the formula that the plan gives for each tensor's size
elements.py   formulas for the elements of tensors such as `arange(n)` and masks
builtins.py   letting those sizes through `int`, `len` and `range`
numbers.py    a number with its formula
paths.py      sets of lengths
formulas.py   arithmetic in z3
"""
