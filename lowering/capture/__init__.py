"""Traces Python methods into graphs. `program.capture` is the way in."""
