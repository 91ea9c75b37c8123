"""The checks of a model that need real samples. They find what would train without an error, but not as meant.

Start at `probe.py`. Before the first step of every attempt, it runs the model on the rows that `samples.py` picks:

- `trace.py` runs one forward and backward pass, and records which parameters it read and which got a gradient.
- `independence.py` tests whether a sample's loss depends on the other samples of its micro-batch.
- `unsaved.py` looks for state that training changes and that an export would lack.
- The task's own `model_notes` looks for whatever is particular to that task.

`snapshot.py` then undoes all that those passes changed. A few samples may not reach every layer, so `coverage.py`
waits for the first real steps before it names the parameters that get no gradient.
"""
