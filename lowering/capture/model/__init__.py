"""The user's model: what was declared, what its methods can reach, and running it in eager.

declarations.py  buffers, methods and resets, as the user declared them
dimensions.py    dynamic sizes
trees.py         nested arguments and results
lines.py         which code is the user's, and the line that it is on
interrupts.py    stopping a trace, to start it again or for Ctrl-C
knowledge.py     all that the traces so far have shown
bytecode.py      the names that a function uses
stand_in.py      the base of what takes the place of a value that is known only at run time
containers.py    the places where Python keeps values, each read and refilled as a dict is
natives.py       objects whose data lies in C, which can be compared and not computed with
replacements.py  Python objects that take the place of iterators and caches
    script/          TorchScript as Python
    reach.py          the walk that finds every object that a method can reach
attributes.py    what has changed since that walk, and putting it back
structure.py     values taken apart into a skeleton and leaves
eager.py         running the methods in eager
calibration.py   the calls that quantisation learns from
eager_log.py     what each line computes in eager
encoders.py      the zeros that nn.TransformerEncoder leaves in padded rows
"""
