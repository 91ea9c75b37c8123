"""The commands that run in one process, without a cluster. `cli` parses their arguments.

- `check` is `raytrain check`. It takes one training step, so it is also the shortest example of running the engine.
- `evaluation` is `raytrain eval`. `eval_results` builds the `eval.json` that it writes.
- `reporting` is `raytrain report`.
- `device` chooses the device for the first two.

At the end of a run, the driver also calls `evaluation` and `reporting`.
"""
