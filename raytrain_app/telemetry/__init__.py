"""Turns the workers' metrics into files, console lines and wandb logs. It imports neither torch nor Ray.

Start at `publisher`. The monitor actor hands it every rank's `RankMetrics`, and it writes one row for each step.

- `stats` reduces the ranks' sums to that row. `timing` adds each rank's use of time, and `ofu` adds GPU utilisation.
- `jsonl` appends to metrics.jsonl and incidents.jsonl, and rolls them back after a restart.
- `progress` holds the state that must survive a restart of the monitor or the driver, such as the run's warnings,
  and computes goodput.
- `wandb_sink` sends the rows to wandb, and `wandb_files` repairs the offline files of a start that was killed.
- `tensorboard_sink` copies metrics.jsonl to an event file for TensorBoard.
- `outages` makes one warning and one incident of a storage outage.
- `console` prints for the user.
- `scores` formats eval.json, and `report` renders report.html from the files in the run's folder.

Nothing here may stop training. A full disk, a closed terminal or an unreachable wandb causes a warning at most.
"""
