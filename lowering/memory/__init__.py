"""Decides which memory each value lives in. Only this stage makes anything in-place."""
