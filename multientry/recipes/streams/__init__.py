"""The recipe for models that map a signal to a signal.

Every tensor that the model computes is a stream of frames. Each part imports only those below it:

    recipe.py       `streaming`, the way in
    proof/          showing that the stages are right for every length of signal
    eager_check.py  comparing the stages with the model
    plan/           turning each recorded call into stages
    observe/        recording the torch calls that the model makes
    runtime/        the stages, which do the model's work a chunk at a time
    trees.py        finding things among nested arguments
"""
