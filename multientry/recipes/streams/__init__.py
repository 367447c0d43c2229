"""The recipe for models that map a signal to a signal.

The model is run on a whole signal while `recording` notes its torch calls. `planning` turns
each call into one of the `stages`, which do the same a chunk at a time.
"""

from multientry.recipes.streams.recipe import streaming

__all__ = ["streaming"]
