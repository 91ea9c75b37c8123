"""Runs a model's factory without keeping its large tensors, for a model that no rank should hold whole.

On the meta device alone, a factory draws no random numbers, loads nothing, and leaves its buffers without values. So
here every operation does run, but its large results are dropped. What remains of each is a `DeferredTensor`: a tensor
on the meta device, and the recipe that computes its values again. Each result's checksum is kept, so a recipe gives
the values that the factory saw, or raises.

- `recording.py` has `deferring`, the context in which the factory runs.
- `tensor.py` has the tensor, and `values_of`, which computes it.
- `recipes.py` records operations and runs them again.
- `heap.py` makes sure that dropped tensors free their memory.
"""
