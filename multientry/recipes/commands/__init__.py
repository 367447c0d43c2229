"""What the command line does with a pretrained model.

export.py           from a model's name to a checked file
chat.py             the terminal chat
transcribe.py       printing a transcript
hub.py              loading a model, its tokenizer and its feature extractor
other_models.py     the error for a model that no recipe takes
tokenizer_files.py  writing the tokenizer, and trying it in the runners' own
runner_form.py      rewriting a tokenizer into what the runners read
turns.py            a conversation as tokens
memory.py           measuring what a file needs
"""
