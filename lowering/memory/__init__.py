"""Buffer assignment and memory planning. This is the only stage that makes a write in-place.

`placement` assigns each value of the pure graph to a tensor, and uses liveness to tell which
tensors can be overwritten. `plan` then gives each scratch tensor an offset in the scratch arena.
"""
