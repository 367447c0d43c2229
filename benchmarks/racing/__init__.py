"""The parts of `python -m benchmarks.race`."""
