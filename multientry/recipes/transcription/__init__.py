"""From a recording to text. This needs neither transformers nor the exporter.

transcribing.py  `transcribe`, the way in
subtitles.py     segments as plain text, SRT, WebVTT or JSON
windows.py       decoding a recording of any length, a window at a time
recordings.py    reading a file of sound
"""
