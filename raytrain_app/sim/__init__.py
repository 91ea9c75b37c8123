"""Scores a policy in closed loop, in any simulator with gymnasium's `reset` and `step`. It knows no Ray.

Start at `episodes`, whose `score` lets a loaded policy drive one environment. `plan` pairs each entry of
`evaluate.envs` with a robot, and `results` turns episodes into metrics.

An environment runs in a process of its own, so that a hang or a crash costs only an episode. `process` starts that
process and calls it, `host` is what runs there, and `observations` finds the policy's inputs in an observation.
None of those imports torch. `trial` tries each environment before a run starts, and `clips` films episodes.

During a run, the trainer stores snapshots of its weights. `scorer` scores them, and `ledger` stores the scores and
keeps `best/` in line with them.
"""
