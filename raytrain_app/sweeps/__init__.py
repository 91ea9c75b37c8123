"""The parts of a sweep that need no Ray. `runtime.tune` runs the trials, and uses these modules in this order.

1. `file` reads and validates the sweep file. Start reading here.
2. `preflight` checks the search space against the job, and prepares the data, before the first trial starts.
3. `search` proposes the values of each trial.
4. `trial_log` records what became of each trial, which is all that a resumed sweep needs.
5. `results` makes the leaderboard, the plot and `best.yaml`.
"""
