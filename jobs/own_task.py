"""A task and a model of your own: regression on every row, and classification on the rows that have a label."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app import Samples, Table, Task, TaskSettings, Term, Tokens


class TwoHeads(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(16, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.values, self.classes = nn.Linear(width, 2), nn.Linear(width, 3)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.trunk(x)
        return self.values(hidden), self.classes(hidden)


class WaveSettings(TaskSettings):
    label_weight: float = 0.5  # becomes the job key task.label_weight


class WaveTask(Task):
    Settings = WaveSettings
    default_model = TwoHeads
    metrics = (Term("accuracy", kind="labels"),)

    def __init__(self, settings: WaveSettings, data) -> None:
        super().__init__(settings, data)
        # Each term is divided by the count of its own kind of token, over all workers.
        self.terms = [Term("fit", kind="values"), Term("class", kind="labels", weight=settings.label_weight)]

    @classmethod
    def layout(cls, settings: WaveSettings) -> Table:
        tokens = {"values": Tokens("target"), "labels": Tokens("label", ignore=-100)}
        return Table(columns=("x", "target", "label"), tokens=tokens)

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        values, scores = model(samples["x"])
        return {  # one value per token, never a mean
            "fit": (values - samples["target"]).square(),
            "class": functional.cross_entropy(scores, samples["label"], reduction="none"),
            "val/accuracy": scores.argmax(1) == samples["label"],
        }

    def predict(self, model: nn.Module, *, x: list[float]) -> dict:
        values, scores = model(torch.tensor(x, dtype=torch.float32))
        return {"values": values.tolist(), "label": int(scores.argmax())}
