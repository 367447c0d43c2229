"""The user's Python, run on values that are known only at run time.

tracer.py       what the files here need of the trace that is running
errors.py       which errors are eager's, and where the code catches them
text.py         text that is made from such values
numbers.py      stand-ins for ints, floats and bools
integers.py     Python's arithmetic on ints, within 64 bits
mathematics.py  the module `math`, and the arithmetic that needs it
identity.py     `is` and `id`
keys.py         subscripts and `in`
stand_ins.py    what builtins do
functionals.py  the few functions of torch.nn.functional that cannot be traced as they are
syntax.py       the syntax tree behind running code, and its regions
regions.py      moving a region into a function
rewriting.py    compiling a function again, with hooks
sourceless.py   functions that cannot be compiled again
hooks.py        what rewritten code calls
implicit.py     the functions that Python calls on its own, such as properties
stacking.py     a long list as one tensor
"""
