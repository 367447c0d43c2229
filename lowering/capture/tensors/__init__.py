"""Tensors and sizes during a trace.

solver.py          proofs about whole numbers
symbols.py         symbolic sizes, and what happens when code asks about them
shapes.py          the shapes of results, from PyTorch's fake tensors
scalars.py         numbers read out of tensors
sources.py         the memory behind the model's own tensors
strided.py         writing to a strided view
decompositions.py  the operators that are being written as others
recorder.py        views, writes and their versions
reshapes.py        code that could tell a view from a copy
"""
