"""Quantisation. `selection` chooses weights, `rounding` rounds them, and `layers` rewrites uses."""
