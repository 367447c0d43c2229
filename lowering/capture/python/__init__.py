"""The Python side of a trace: the model's attributes, the user's lines, branches and guards."""
