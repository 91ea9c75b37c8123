"""The contract between a task and the engine.

Data owns token kinds and masks, a task owns its model and loss terms, and the engine owns every reduction.
"""

import copy
import math
import random
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.config.references import factory_arguments, import_object
from raytrain_app.config.schema import TaskSettings
from raytrain_app.core.batch import Batch
from raytrain_app.core.metrics import Term
from raytrain_app.core.spec import DataSpec, Layout
from raytrain_app.errors import JobError
from raytrain_app.utils import hashing

_TAKEN = {"loss", "samples", "samples_dropped"}


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Always a copy. For a GPU it goes through pinned memory, since a copy from any other waits for the device."""
    if device.type != "cuda":
        return torch.from_numpy(np.array(values, order="C")).to(device)
    pinned = torch.empty(values.shape, dtype=torch.from_numpy(np.empty(0, values.dtype)).dtype, pin_memory=True)
    pinned.numpy()[...] = values
    return pinned.to(device, non_blocking=True)


class Noise:
    """Random tensors whose row for a sample depends on that sample's key and the order of draws alone."""

    def __init__(self, keys: np.ndarray, device: torch.device) -> None:
        self._keys = keys
        self._device = device
        self._draws = 0

    @classmethod
    def seeded(cls, seed: int | None, rows: int, device: torch.device) -> "Noise":
        return cls(cls.keys(seed, rows), device)

    @staticmethod
    def keys(seed: int | None, rows: int) -> np.ndarray:
        """For inference. Without a seed, every call differs."""
        return hashing.keyed_hash(secrets.randbits(63) if seed is None else seed % 2**63, np.arange(rows))

    def on_host(self) -> np.ndarray:
        """`[B]`, from 0 up to 1, for choices that must not wait for the device."""
        self._draws += 1
        return hashing.uniform(self._keys, self._draws)

    def uniform(self, *shape: int) -> Tensor:
        """`[B, *shape]`, strictly between 0 and 1."""
        self._draws += 1
        seeds = to_device(hashing.keyed_hash(self._keys, self._draws).view(np.int64), self._device)
        counters = torch.arange(math.prod(shape), device=self._device) * _signed(hashing.GOLDEN)
        bits = seeds[:, None] + counters
        for shift, multiplier in hashing.ROUNDS:
            bits.bitwise_xor_((bits >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(_signed(multiplier))
        # The top 23 bits, which float32 holds exactly even after the half is added.
        return (bits >> 41).float().add_(2**22 + 0.5).mul_(2.0**-23).reshape(len(self._keys), *shape)

    def normal(self, *shape: int) -> Tensor:
        return self.uniform(*shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def seed_everything(seed: int) -> None:
    """Seeds what a model may draw from by itself, on the CPU."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed((seed ^ seed >> 32) % 2**32)


def _signed(constant: int) -> int:
    return constant - (1 << 64)


class Samples(Mapping[str, Tensor]):
    """A micro-batch on the model's device: its columns by name, with `masks` by token kind and `noise`."""

    def __init__(
        self, batch: Batch, device: torch.device, validating: bool = False, ready: Mapping[int, Tensor] | None = None
    ) -> None:
        """`ready` has copies that are already on the device, by the `id` of their array."""
        self.validating = validating
        self.host = batch  # the same rows as numpy arrays, with their tags
        self._device, self._ready = device, ready or {}
        self._embodiment = batch.tags["embodiment"]
        self._columns = {name: self.move(values) for name, values in batch.inputs.items()}
        self.masks = {kind: self.move(mask) for kind, mask in batch.masks.items()}
        self.noise = Noise(batch.tags["key"], device)

    @cached_property
    def embodiment(self) -> Tensor:
        """Each sample's position in `DataSpec.embodiments`."""
        return self.move(self._embodiment)

    @cached_property
    def groups(self) -> dict[int, Tensor]:
        """The rows of each embodiment present. They are found on the host, so routing never waits for the device."""
        return {int(each): self.move(np.flatnonzero(self._embodiment == each)) for each in np.unique(self._embodiment)}

    def move(self, values: np.ndarray) -> Tensor:
        ready = self._ready.get(id(values))
        return to_device(values, self._device) if ready is None else ready

    def __getitem__(self, name: str) -> Tensor:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


class Task(ABC):
    """What is learnt. A task is built anew in every process, from its settings and the data's description."""

    Settings: ClassVar[type[TaskSettings]] = TaskSettings
    default_model: ClassVar[Callable[..., nn.Module] | None] = None
    terms: Sequence[Term]
    metrics: Sequence[Term] = ()

    def __init__(self, settings: Any, data: DataSpec) -> None:
        self.settings = settings
        self.data = data

    @classmethod
    @abstractmethod
    def layout(cls, settings: Any) -> Layout:
        """How to read the sources."""

    @classmethod
    def default_lr(cls, settings: Any) -> float:
        return 1e-3

    @abstractmethod
    def losses(self, model: nn.Module, samples: Samples) -> Mapping[str, Tensor]:
        """For each term, one unreduced loss per token: `[B, ...]`, shaped like its kind's mask.

        When `samples.validating`, each metric is returned in the same way, as `val/NAME`.
        """

    def predict(self, model: nn.Module, **inputs: Any) -> Any:
        """Serves `raytrain_app.load(...).predict`."""
        raise JobError(f"{type(self).__name__} defines no predict. Call the loaded `.model` yourself.")

    def picture(self, model: nn.Module, samples: Samples) -> bytes | None:
        """A PNG of what the model makes of a few held-out samples, for wandb and the report."""
        return None

    def offered_arguments(self) -> dict[str, Any]:
        """Facts about the data, passed to a model factory that requires parameters of these names."""
        return {}

    def describe_model(self, model: nn.Module) -> Any:
        """JSON for an export, if `rebuild_model` needs more than the settings."""
        return None

    def rebuild_model(self, description: Any) -> nn.Module:
        """The model that an export's weights will be loaded into."""
        return self.build_model()

    def model_factory(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        factory = import_object(self.settings.model, "task.model") if self.settings.model else type(self).default_model
        if factory is None:
            raise JobError(f"task.model: {type(self).__name__} has no default model. Name one as package.module:name.")
        if isinstance(factory, nn.Module):
            return partial(copy.deepcopy, factory), {}
        return factory, factory_arguments(factory, self.settings.model_args, self.offered_arguments())

    def build_model(self) -> nn.Module:
        factory, arguments = self.model_factory()
        try:
            model = factory(**arguments)
        except (TypeError, ValueError) as error:
            raise JobError(f"task.model raised {type(error).__name__}: {error}. Check task.model_args.") from error
        if not isinstance(model, nn.Module):
            raise JobError(f"task.model returned {type(model).__name__}. It must return a torch.nn.Module.")
        while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        return model


def terms_and_metrics(task: Task) -> tuple[Term, ...]:
    """The task's terms, and then its metrics as terms."""
    metrics = (replace(each, name=f"val/{each.name}", weight=0.0) for each in task.metrics)
    terms = (*getattr(task, "terms", ()), *metrics)
    if not getattr(task, "terms", ()) or len({term.name for term in terms}) < len(terms):
        raise JobError(f"{type(task).__name__} needs at least one Term in `terms`, and no name twice.")
    for metric in task.metrics:
        if (
            not metric.name
            or metric.name.startswith("val/")
            or metric.name in _TAKEN | {f"{t.name}_loss" for t in terms}
        ):
            raise JobError(
                f"A metric cannot be called {metric.name!r}: it is reported as val/NAME. Choose another name."
            )
    return terms
