"""Runs jobs under Ray Tune.

`sweep` is the driver of `raytrain sweep`. It checks the sweep, connects to Ray, and calls `tuner`, which runs the
remaining trials in one `Tuner.fit` and records how each ended. Each trial is a `trial.Trial` actor, which is itself the
driver of a whole run. `raytrain_app.trainable` hands the same class to a user's own Tuner.

The parts of a sweep that need no Ray are in `raytrain_app.sweeps`.
"""
