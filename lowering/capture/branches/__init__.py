"""Python code that branches or loops on a value known only at run time.

paths.py    following the code both ways
merging.py  joining the paths through a region again
loops.py    a region that repeats, as a loop of the file
running.py  one trace's answers to the rewritten code
"""
