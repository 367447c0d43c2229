"""Decoding with an exported file. This needs neither transformers nor the exporter.

decoding.py  `generate`: feeding a prompt, and yielding tokens
sampling.py  choosing a token from logits
"""
