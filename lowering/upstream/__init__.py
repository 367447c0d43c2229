"""The only package that may use private names of PyTorch and ExecuTorch, each with its reason.

When a new release of either breaks export, look here first.
"""
