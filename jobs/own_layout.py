"""A layout of your own: recordings of any length, from which each read takes a new window to forecast."""

import numpy as np
from torch import Tensor, nn

from raytrain_app import CustomLayout, Samples, Task, TaskSettings, Term

PAST = 8
FUTURE = 4


def recordings(rows: int = 256) -> list[dict]:
    """Returns made-up sine waves of different lengths. Some end before a window does."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(PAST + 1, 60, rows)
    return [{"signal": np.sin(rng.uniform(0, 6) + rng.uniform(0.2, 0.6) * np.arange(length))} for length in lengths]


class Windows(CustomLayout):
    columns = ("signal",)

    def sample(self, row: dict, rng: np.random.Generator | None) -> tuple[dict, dict]:
        signal = row["signal"]
        # A held-out row has no generator, and always gives its first window.
        start = 0 if rng is None else rng.integers(len(signal) - PAST)
        window = signal[start : start + PAST + FUTURE]
        padded = np.pad(window, (0, PAST + FUTURE - len(window)))
        is_known = np.arange(FUTURE) < len(window) - PAST
        return {"past": padded[:PAST], "future": padded[PAST:]}, {"steps": is_known}


def forecaster(width: int = 32) -> nn.Module:
    return nn.Sequential(nn.Linear(PAST, width), nn.SiLU(), nn.Linear(width, FUTURE))


class Forecast(Task):
    """Train it with task.use=jobs.own_layout:Forecast, on the source jobs.own_layout:recordings."""

    default_model = staticmethod(forecaster)
    terms = (Term("error", kind="steps"),)

    @classmethod
    def layout(cls, settings: TaskSettings) -> Windows:
        return Windows()

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        return {"error": (model(samples["past"]) - samples["future"]).square()}
