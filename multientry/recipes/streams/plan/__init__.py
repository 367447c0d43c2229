"""Making stages from the recordings of a model.

planning.py    the way in: each call in turn
attention.py   attention over a window
framewise.py   calls that treat each frame alone
positions.py   tensors that follow from the position, such as `arange(n)`
upsampling.py  calls that spread a frame over several
moves.py       calls that move along time: convolutions, pools, pads and slices
tracks.py      padding, delaying and windowing a stream
"""
