"""Recording a model.

trials.py     recordings on signals of several lengths, and what their differences show
recording.py  the torch calls that a model makes on one signal
"""
