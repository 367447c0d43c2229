"""What the command line does with a pretrained model.

export.py  from a model's name to a checked file
chat.py    the terminal chat
hub.py     loading a model and its tokenizer
"""

from multientry.recipes.common import require_transformers

require_transformers()
