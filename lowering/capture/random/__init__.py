"""Random numbers, written in plain operators so that a file and eager can draw the same ones.

stream.py     the generator
operators.py  each of PyTorch's random operators, as a function of the generator
choices.py    multinomial and randperm
searches.py   the distributions that need a loop
reseeding.py  noticing a method that seeds PyTorch's own generator
"""
