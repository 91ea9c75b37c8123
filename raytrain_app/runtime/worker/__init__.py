"""Code that runs on each Ray Train worker. Start reading at `train_fn`.

`train_fn` builds the engine's `Trainer`, and connects it to the rest of the run:

- `member` takes it from one process group to the next, by the driver's orders, which arrive in the `mailbox`.
- `runtime.loading` supplies the batches, through Ray Data.
- `monitor_client` sends the metrics to the monitor actor.
- `reporter` calls `ray.train.report`.
- `watchdog` ends the process if the loop stops making progress.

Each of the last four works on a thread of its own. In a healthy run, the training loop waits for Ray only when a
batch is late.
"""
