"""The Ray task that plays some episodes with stored weights. It runs beside the ranks, and is none of them."""

import faulthandler
import time
from functools import partial

from ray import cloudpickle

from raytrain_app.config import live
from raytrain_app.inference import load
from raytrain_app.runtime.loading.task import UserCode
from raytrain_app.sim.episodes import play
from raytrain_app.sim.plan import EpisodeTask
from raytrain_app.sim.results import Episode
from raytrain_app.utils.outage import retry_reading
from raytrain_app.utils.storage import Location

# A prediction gets this long. The environment's own calls have their own limit.
_PREDICTION_S = 600.0
_RENEW_EVERY_S = 1.0


def play_episodes(export: Location, task: EpisodeTask, code: UserCode, storage_timeout_s: float) -> list[Episode]:
    """If the policy hangs, this ends the process, and the driver sees a task that has died."""
    code.set_up_imports()
    renewed_at = -_RENEW_EVERY_S

    def renew_deadline() -> None:
        nonlocal renewed_at
        if time.monotonic() - renewed_at >= _RENEW_EVERY_S:
            renewed_at = time.monotonic()
            faulthandler.dump_traceback_later(_PREDICTION_S + 2 * task.plan.settings.timeout_s, exit=True)

    with live.registered(cloudpickle.loads(code.live_objects)):
        trained = retry_reading(partial(load, str(export)), timeout_s=storage_timeout_s, what=export)
        try:
            return play(trained, task, on_progress=renew_deadline)
        finally:
            faulthandler.cancel_dump_traceback_later()
