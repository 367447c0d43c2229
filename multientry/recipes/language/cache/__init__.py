"""The state of a decoder.

model_cache.py  what a model keeps in its own cache, and how to stand in for that
ranges.py       which layers are proved to fit in float16
kv_cache.py     our buffers: keys, values, recurrent state and the position
"""
