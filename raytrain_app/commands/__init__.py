"""The commands that need no cluster. `cli` parses their arguments.

- `check` is `raytrain check`. `run_folder_check` looks at the run's folder for it, and `dry_run` tries the job on
  two ranks.
- `evaluation` is `raytrain eval`. `eval_results` builds the `eval.json` that it writes.
- `export` is `raytrain export`.
- `serving` is `raytrain serve`.
- `reporting` is `raytrain report`.
- `device` chooses the device for `evaluation` and `serving`.

At the end of a run, the driver also calls `evaluation` and `reporting`.
"""
