"""The types that the data pipeline, the tasks, the engine and the telemetry pass to each other.

Start with `contract`, which defines `Task` and the `Samples` that a task computes its losses on.

- `spec` holds the layouts with which a task asks for data, and the `DataSpec` that describes the data to the task.
- `batch` holds `Batch`, the NumPy arrays that the data pipeline gives to the engine.
- `tokens` decides which tokens of a sequence count towards a loss.
- `metrics` holds a task's loss terms, and the sums that each rank sends to the monitor.
- `loss_metrics` turns those sums into named metrics, and `selection` says which model was chosen by one of them.
- `sim` names closed-loop scores and their files, and gives their confidence interval.
- `callback` defines `Callback`, a user's code that runs between steps, and `logged` checks what it logs.
- `crashes` holds what a worker leaves behind when it dies inside the model, and what the next workers are told.
  `read_watch` does the same for reads, and `death_report` speaks for a process that has no driver.
- `read_errors` holds the texts that say why a sample could not be read.
- `robot` describes one embodiment, and converts its vectors between raw units and the model's.
- `notes` holds `Note`, a warning or a correction that is given before training.
- `preview` builds a throwaway copy of a user's model, and `tracing` records the torch functions that it calls.

This file imports nothing, because `contract` imports torch and the data pipeline must start without it.
"""
