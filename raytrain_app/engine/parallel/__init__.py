"""Data parallelism in which a rank that fails, or has no samples, cannot make the others hang.

Start at `replica.py`, which runs one rank's forward and backward passes. It has `gradients.py` reduce the gradients
over the ranks with DDP. `group.py` has the other collectives, which carry counts, flags and errors between the ranks.
`statistics.py` sums a task's batch statistics over the global batch.
"""
