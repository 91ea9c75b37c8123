"""Saving and resuming a run.

Start at `saver.py`, through which all ranks save, resume and export together. `stateful.py` says what a part of the
trainer must offer in order to be saved, and lays the parts' state out in a snapshot. `checkpoints.py` manages
the checkpoints' folders and files, and `reading.py` has the ranks verify one together.

`checkpoint_writes.py` and `export_writes.py` begin the writes. `writer.py` runs them in the background and outlasts
an outage. Rank 0 writes a small state alone. `division.py` gives each rank a part of any other, and `joint.py` tells
rank 0 when all parts are stored. `spare.py` keeps an export that is waiting for the storage safe from the loss of
rank 0.

`marks.py` knows which checkpoints hold a healthy model, so that the last of those is never deleted.
"""
