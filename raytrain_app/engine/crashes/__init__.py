"""Finding the row behind the death of a process, or behind an exception.

- `watch.py` records which rows the model is running, and holds what the driver has found out from earlier deaths.
- `screening.py` runs suspects alone, so that the next death points to one row, and drops the convicted rows.
- `injection.py` makes a sample crash, as `guard.faults` asks.
- `blame.py` finds the row that raises an ordinary exception.

The driver's side is in `runfolder/crashes.py`, and `core/crashes.py` has what passes between the two.
`data/screened_reads.py` screens the rows whose reading ends the process.
"""
