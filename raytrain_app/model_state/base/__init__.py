"""The base of a fine-tuned model: its frozen tensors, which checkpoints and exports leave out.

A tensor of the base either has a lasting source, from which the model's factory loads it again, or is stored once in
the run's `base/`. Either way its checksum is recorded, and is verified whenever the model is put together.

- `record.py` is what checkpoints and exports say about the base, and `checksums.py` computes the checksums in it.
- `sources.py` watches the factory, to learn which values come from a lasting source.
- `store.py` writes and reads `base/`.
- `assembly.py` builds a model on a recorded base, and explains a base that has changed or gone.
- `moves.py` finds a source that is no longer where it was.
"""
