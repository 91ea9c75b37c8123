"""Runs the user's callbacks between steps, so that no fault or failure changes what they see or keep.

Start at `runner.py`, which calls a hook on every rank and then has the ranks agree on what came of it. `states.py`
holds the callbacks' state as of the last such agreement, and `protection.py` keeps a hook from changing the training.
"""
