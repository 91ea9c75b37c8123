"""Code that runs in the driver, which is the `raytrain train` process or the caller of `raytrain_app.train`.

Each module calls the next:

1. `launch` resolves the job, locks the run's folder and connects to Ray.
2. `run` starts the monitor and the control actor. When training ends, it has `ending` write the summary and the
   report, which wait out an outage in `storage_wait`.
3. `supervisor` starts a fit for the workers, or several in turn. `room` says for how many the cluster has room.
4. `fit` is one `TorchTrainer.fit` with a fixed number of slots for workers.
5. `coordinator` talks to the fit's workers. The `roster` decides who trains together, `replacements` fills the slots of
   lost workers, and `failures` keeps the account of them.

`closed_loop` scores the weights that the workers store, in Ray tasks.
`monitor_handle` brings the monitor's messages to the console. `logs` and `signals` take over the process's output and
its signal handlers for the length of a run. `open_folder` is what `launch` hands to `run`.
"""
