"""Tensors and sizes during a trace.

symbols.py   symbolic sizes, and what happens when code asks about them
solver.py    proofs about whole numbers
sources.py   the memory behind the model's own tensors
recorder.py  views, writes and their versions
strided.py   writing to a strided view
reshapes.py  code that could tell a view from a copy
"""
