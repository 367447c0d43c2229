"""The recipe for models that map a signal to a signal.

Every tensor that the model computes is a stream of frames, whose `clocks` say how many frames it
has for each length of signal. The model runs on trial signals (`trials`) while `recording` notes
its torch calls. `planning` turns each call into `stages`, which do the same a chunk at a time.
"""

from multientry.recipes.streams.recipe import streaming

__all__ = ["streaming"]
