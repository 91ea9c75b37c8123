"""The `optim` section of a job. docs/optimisers.md describes its keys."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from raytrain_app.config.references import is_reference
from raytrain_app.config.section import Count, Natural, NonNegative, Positive, Section, Text

BUILT_IN_OPTIMIZERS = ("adamw", "sgd", "muon")


class ParameterGroup(Section):
    """The parameters that match a pattern, and their own settings. Any further key is an option of the optimiser."""

    model_config = ConfigDict(extra="allow")

    match: Text | Annotated[list[Text], Field(min_length=1)]
    lr: NonNegative | None = None
    weight_decay: NonNegative | None = None
    # With `optim.name: muon`, this overrides the choice between Muon and AdamW.
    optimizer: Literal["muon", "adamw"] | None = None

    @property
    def patterns(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else self.match

    @property
    def options(self) -> dict[str, Any]:
        """The keys that the group has in place of those in `optim.args`."""
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if "params" in self.options:
            raise ValueError("`match` chooses a group's parameters, so remove `params`")
        _require_json(self.options)
        return self


class Optim(Section):
    """The optimiser and its learning rate schedule."""

    name: Literal["adamw", "sgd", "muon"] | Text = "adamw"
    lr: Positive | None = None
    weight_decay: NonNegative = 0.0
    args: dict[str, Any] = {}
    groups: list[ParameterGroup] = []
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "cosine"
    warmup_steps: Natural | None = None
    decay_steps: Count | None = None
    min_lr: NonNegative = 0.0
    clip_norm: Positive | None = 1.0

    @property
    def is_built_in(self) -> bool:
        """Whether `name` is one of the package's own choices, and not a reference to a factory."""
        return self.name in BUILT_IN_OPTIMIZERS

    def turns_on(self, option: str) -> bool:
        """Returns whether `args` or any group gives this option a value that is not zero or false."""
        return any(options.get(option) for options in (self.args, *(group.options for group in self.groups)))

    @field_validator("name", mode="before")
    @classmethod
    def _check_name(cls, name: Any) -> str:
        if isinstance(name, str) and (name in BUILT_IN_OPTIMIZERS or is_reference(name)):
            return name
        raise ValueError(f"should be adamw, sgd, muon or a reference such as torch.optim:RMSprop, not {name!r}")

    @field_validator("args", "groups", mode="before")
    @classmethod
    def _null_means_empty(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None:
            return value
        return {} if info.field_name == "args" else []

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: dict[str, Any]) -> dict[str, Any]:
        for key in ("lr", "weight_decay"):
            if key in args:
                raise ValueError(f"{key} has a key of its own. Move it to optim.{key}")
        if "params" in args:
            raise ValueError("the optimiser is given the model's parameters, so remove `params`. See optim.groups")
        _require_json(args)
        return args


def _require_json(arguments: dict[str, Any]) -> None:
    """The run's folder stores the arguments as strict JSON."""
    for key, value in arguments.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(f"{key} should hold only finite numbers, text and booleans, not {value!r}") from None
