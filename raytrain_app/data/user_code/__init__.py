"""Runs the user's own code at each read: `data.transform`, and Python datasets with `cache: false`.

Start at `calls`, which makes one such call repeatable, and decides whether its exception is the sample's fault.

- `generators` seeds the global generators for a sample, and gives them back afterwards.
- `transient` recognises the exceptions of a network or a host.
- `transform` calls the transform, `results` checks what it returns, and `trial` tries it before training.
  `sequences` applies it to rows of any length.
- `items` builds a Python dataset and reads its items. `survey` describes it from a few of those, and `dataset_rows`
  reads it in place.

docs/transforms.md describes all this from the user's side.
"""
