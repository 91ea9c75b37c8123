"""Saving and resuming a run.

Start at `saver.py`, through which all ranks save, resume and export together. `stateful.py` says what a part of the
trainer must offer in order to be saved, and lays the parts' state out in a snapshot. `checkpoints.py` writes
snapshots to files and reads them back. `writer.py` runs the writes in the background and outlasts an outage, and
`spare.py` keeps an export that is waiting for the storage safe from the loss of rank 0.

`marks.py` knows which checkpoints hold a healthy model, so that the last of those is never deleted.
"""
