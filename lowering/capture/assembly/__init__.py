"""The traces of each method as one function over buffers.

like_forms.py  the slots that methods read, and the forms that they cannot tell apart
storage.py     the buffers that hold the Python state
    showing.py     the names under which a session shows it
    inlining.py     one trace, reading and writing those buffers
join.py        all traces of a method, with branches between them
signatures.py  what a method takes and returns
captured.py    the record of a captured program
generated.py   resets, constants, and other methods that nobody wrote
entries.py     all methods, over the layout of state
"""
