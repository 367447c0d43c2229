"""Loading a file, and calling it: checked arguments, named state and snapshots."""
