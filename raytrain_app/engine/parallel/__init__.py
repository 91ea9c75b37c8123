"""Data parallelism in which a rank that fails, or has no samples, cannot make the others hang.

Start at `replica.py`, which runs one rank's forward and backward passes. It reduces the gradients through the
`Parallel` of `protocol.py`, for which `wrap.py` picks an implementation. `unsharded.py` is the plain one, and uses DDP
through `gradients.py`. `sharded_optimizer.py` divides the update between the ranks too, and has `exchange.py` share its
result. `fsdp/` divides the weights and the gradients as well, apart from those that `whole.py` names. `group.py` has
the other collectives, which carry counts, flags and errors between the ranks.
`blocks.py` finds the modules that `shard: full` gathers one at a time, and `entangled.py` the parameters that it must
leave whole because something else refers to them. `statistics.py` sums a task's batch statistics over the global batch.
"""
