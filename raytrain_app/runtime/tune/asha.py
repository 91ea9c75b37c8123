"""The scheduler that stops a sweep's poor trials early."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.trial_log import TrialLog

# Stopping a trial after more than this fraction of its steps would save too little.
_LAST_RUNG = 0.8


def build_asha(sweep: Sweep, trial_log: TrialLog) -> ASHAScheduler:
    """Returns a scheduler that compares trials at the same fraction of their length, and knows the earlier trials."""
    scheduler = _PreconfiguredAsha(
        time_attr="progress",
        # The rungs come slightly early. In floating point 0.2 x 3 is above 0.6, so a trial at 0.6 would miss its rung.
        grace_period=sweep.grace * (1 - 1e-9),
        max_t=max(sweep.grace, _LAST_RUNG),
        reduction_factor=sweep.reduction_factor,
        stop_last_trials=False,
    )
    scheduler.set_search_properties(sweep.metric, sweep.mode)
    for record in trial_log.records:
        if not record.is_final:
            continue
        # A resumed sweep replays each ended trial's metrics, so that new trials are compared with them.
        trial = SimpleNamespace(trial_id=record.trial)
        scheduler.on_trial_add(None, trial)
        for step, value in trial_log.curve(record, sweep.metric):
            result = {"progress": step / record.planned_steps, sweep.metric: value}
            decision = scheduler.on_trial_result(None, trial, result)
            if decision == scheduler.STOP and record.status == "stopped":
                break
    return scheduler


class _PreconfiguredAsha(ASHAScheduler):
    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """The replay has already set the metric and the mode. Tune sets them again, and fails if that is refused."""
        super().set_search_properties(metric, mode, **spec)
        return True
