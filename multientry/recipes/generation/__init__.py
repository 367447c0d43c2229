"""Decoding with an exported file. This needs neither transformers nor the exporter.

decoding.py     `generate`: feeding a prompt, and yielding tokens
options.py      its arguments, and the settings that the file holds
beams.py        beam search
sampling.py     drawing a token
rules.py        the settings that change a token's score
spectrogram.py  scaling a spectrogram as an encoder of speech takes it
"""
