"""Code that runs on each Ray Train worker. Start reading at `train_fn`.

`train_fn` builds the engine's `Trainer`, and connects it to the rest of the run through a `TrainerIO`:

- `ingest` supplies the batches, through Ray Data.
- `monitor_client` sends the metrics to the monitor actor.
- `reporter` calls `ray.train.report`, and watches for a preemption notice.
- `watchdog` ends the process if the loop stops making progress.

Each works on a thread of its own. In a healthy run, the training loop waits for Ray only when a batch is late.
"""
