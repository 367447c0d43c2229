"""The contestants in the race of language models, and the process that each runs in."""
