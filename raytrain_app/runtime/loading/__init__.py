"""Loads one rank's batches through Ray Data. Start reading at `loaders`.

A *block* is a rank's shards of some consecutive batches, and a *loader* is a Ray Data task that loads one.

- `loaders` yields a stream's batches. It loads a block in the worker's own process whenever Ray Data cannot supply it.
- `feed` keeps Ray Data a bounded number of blocks ahead of the training loop.
- `pace` measures how long loading and training take, and so sizes the blocks and counts the loaders.
- `pool` starts loaders on the nodes where `placement` finds CPUs to spare.
- `executor` runs the Datasets, in an actor of its own.
- `task` is what runs in a loader's process. It does not import torch.

Ray Train's `streaming_split` is not used, because which rows it gives to a rank depends on timing and on the world
size. Here timing decides only which process loads a batch.
"""
