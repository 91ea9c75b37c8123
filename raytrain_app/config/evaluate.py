"""The `evaluate` section of a job. docs/closed-loop.md describes its keys."""

from typing import Annotated, Any

from pydantic import Field

from raytrain_app.config.section import Count, Section, Text


class Environment(Section):
    """A simulator in which the policy is scored."""

    use: Text
    args: dict[str, Any] = {}
    embodiment: Text | None = None
    text: Text | None = None
    episodes: Annotated[int, Field(ge=1, le=100_000)] = 20
    replan: Count = 4
    name: Text | None = None
    # This is the first episode's seed. It is far from the small seeds with which demonstrations are often recorded.
    seed: Annotated[int, Field(ge=0, lt=2**30)] = 100_000
    max_steps: Count | None = None
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 1
    timeout_s: Annotated[float, Field(gt=0, le=86_400)] = 120.0


class Evaluate(Section):
    """Where and how often a policy is scored in closed loop."""

    every: Count | None = None
    envs: list[Environment] = []
