"""Code that runs in the driver, which is the `raytrain train` process or the caller of `raytrain_app.train`.

Each module calls the next:

1. `launch` resolves the job, locks the run's folder and connects to Ray.
2. `run` starts the monitor and the control actor. When training ends, it writes the summary and the report.
3. `supervisor` finds room for the workers, and starts training again whenever the number of workers should change.
4. `fit` is one `TorchTrainer.fit` with a fixed number of workers.

`monitor_handle` brings the monitor's messages to the console. `logs` and `signals` take over the process's output and
its signal handlers for the length of a run.
"""
