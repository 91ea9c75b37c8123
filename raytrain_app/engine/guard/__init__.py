"""The guarded step, in which a bad sample costs only that sample and running out of memory costs only time.

Start at `step.py`, which has the loop of tries that makes up one step. It draws on these modules:

- `status.py` has the two small all-reduces from which every rank reaches the same decision.
- `lookahead.py` counts the next batch early, so that a healthy step needs only one of those all-reduces.
- `handler.py` decides what to change after a failed try, and `search.py` finds the bad samples for it.
- `tracing.py` shows the search in which rows a NaN begins, by watching the calls that `layers.py` recognises.
- `outliers.py` finds the rows whose finite but absurd values would wreck the model's running statistics.
- `recovery.py` holds what the next try will use, and records the events that become incidents.
- `buffers.py` undoes what a failed try did to the model's state, with `tracked.py` and `extra_state.py`.
- `unreadable.py` sorts the samples that could not be read, which are dropped before any pass.
- `spikes.py` says how large a gradient norm may be.

Some modules stand apart. `limits.py` ends a run that drops or skips too much. `faults.py` and `storage_faults.py`
inject faults on request.

`divergence.py` and `examination.py` tell whether the model itself has blown up, and `blow_up.py` injects that fault.
docs/guard.md describes all this from the user's side.
"""
