"""TorchScript as Python, so that it is traced like the rest of the user's code.

operators.py    the Python for each operator that only TorchScript has
translation.py  a graph as the source of a function
modules.py      a scripted or traced module as a plain one, while the model is borrowed
"""
