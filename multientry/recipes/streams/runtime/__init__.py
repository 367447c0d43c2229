"""The streamed model, which is what gets exported.

stream.py  `step` and `flush`
stages.py  the pieces that they run: plain calls, windows and recurrences
chunks.py  the tensors and frame counts of one call
clocks.py  how many frames a stream has, for each length of signal
"""
