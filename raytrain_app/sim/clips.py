"""Films episodes for the report, by replaying their actions. A renderer that fails can therefore change no score."""

import base64
import io
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image

from raytrain_app.errors import JobError
from raytrain_app.sim.plan import EnvPlan
from raytrain_app.sim.process import EnvError, EnvProcess
from raytrain_app.sim.results import Episode, Score

_MAX_FRAMES = 40
_MAX_SIDE = 200
_FRAME_MS = 100
_LAST_FRAME_MS = 1000
# No further clip is begun after this long.
_BUDGET_S = 30.0


def film(
    plans: Sequence[EnvPlan], scores: Mapping[str, Score], on_problem: Callable[[str], None]
) -> dict[str, list[dict[str, Any]]]:
    """Returns up to two clips of each environment that renders: an episode that succeeded, and one that did not."""
    deadline = time.monotonic() + _BUDGET_S
    clips: dict[str, list[dict[str, Any]]] = {}
    for plan in plans:
        if time.monotonic() > deadline:
            on_problem(f"Rendering is slow, so the report shows no episodes from {plan.name} on.")
            break
        recorded = [episode for episode in scores[plan.name].episodes if episode.actions]
        first_by_outcome = {episode.success: episode for episode in reversed(recorded)}
        if not recorded:
            continue
        with closing(EnvProcess()) as process:
            try:
                process.make(plan, renders=True)
                for episode in sorted(first_by_outcome.values(), key=lambda episode: episode.seed):
                    if frames := _replay(process, episode):
                        clip = {"seed": episode.seed, "success": episode.success, "webp": _encode(frames)}
                        clips.setdefault(plan.name, []).append(clip)
            except (EnvError, JobError) as error:
                on_problem(f"The report lacks episodes of {plan.name}. While it was rendered: {error}")
    return clips


def _replay(process: EnvProcess, episode: Episode) -> list[Image.Image]:
    """Returns no frames if the environment does not render, or if the replay ends otherwise than the episode did."""
    assert episode.actions is not None
    process.call("reset", [episode.seed])
    frames = [process.call("render")]
    if frames[0] is None:
        return []
    spacing = math.ceil(len(episode.actions) / _MAX_FRAMES)
    for step, action in enumerate(episode.actions, start=1):
        (frame,) = process.call("step", {0: np.array(action, np.float32)}).values()
        is_last = step == len(episode.actions) or frame.is_over
        if is_last or step % spacing == 0:
            frames.append(process.call("render"))
        if is_last:
            break
    if bool(frame.success) != episode.success:
        return []
    return [Image.fromarray(pixels) for pixels in frames if pixels is not None]


def _encode(frames: list[Image.Image]) -> str:
    """Returns an animated WebP image in base64."""
    for frame in frames:
        frame.thumbnail((_MAX_SIDE, _MAX_SIDE))
    first, *others = [frame.resize(frames[0].size) for frame in frames]
    durations = [_FRAME_MS] * len(others) + [_LAST_FRAME_MS]
    file = io.BytesIO()
    first.save(file, "WEBP", save_all=True, append_images=others, duration=durations, loop=0, quality=70)
    return base64.b64encode(file.getvalue()).decode()
