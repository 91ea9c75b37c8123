"""The parts of `engine/optimizer.py`, which is all that the rest of the engine uses.

`groups.py` divides the parameters by the job's patterns, and `muon.py` finds those that suit Muon. `arguments.py`
checks the job's arguments against an optimiser's signature. `built_in.py` runs AdamW, SGD and Muon, whose state is
known. `custom.py` runs the optimiser that a user's factory returns, and `custom_state.py` stores whatever that holds,
which `custom_decoder.py` reads back.

In a sharded run, `local_weights.py` has this rank's rows of the parameters. `targets.py` gives the optimiser those, or
whole matrices if it needs them. `split.py` divides a user's optimiser between the ranks, once `split_trial.py` has
shown that this changes nothing.
"""
