"""What a test asks for, what it gets back, and what the coordinator tells the workers."""

import signal
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from raytrain_app.core.crashes import CrashFindings
from tests.support import toys

# This stage lasts from the forming of a group to its first step.
JOIN = "join"


class Kill(NamedTuple):
    """Ends the worker in `slot` just before or after one of its collectives."""

    # This is JOIN, or else the number of rollbacks so far and a step, which includes the work that follows it.
    stage: tuple[int, int] | str
    # This is the collective's place in the stage. A name stands for the first collective that has it.
    index: int | str
    slot: int
    is_after: bool = False
    # The worker in this slot does not get the collective's result, as if the victim's last message had been cut off.
    laggard: int | None = None
    signal: int = signal.SIGKILL


@dataclass
class Scenario:
    """`batches` and `validation` are global batches, and `sections` are the keys of `toys.make_job`."""

    batches: list
    validation: list = field(default_factory=list)
    sections: dict = field(default_factory=dict)
    model_args: dict = field(default_factory=dict)
    task_class: type = toys.ToyTask
    workers: int = 3
    # The survivors take this many steps before a replacement joins. With 0 they wait for it.
    steps_alone: int = 0
    # The workers regroup after each step, although none was lost.
    always_regroups: bool = False
    # The last rank of a broken group saves a checkpoint by itself, as a survivor does that has to wait.
    saves_alone: bool = False
    crashes: CrashFindings = field(default_factory=CrashFindings)
    backend: str = "gloo"
    # Each worker calls this with its trainer whenever it has left a group, and the outcome keeps the results.
    inspect: object = None


@dataclass
class Outcome:
    folder: Path
    # These three are by slot. The last lists the names of the collectives in the latest run of each stage.
    states: dict = field(default_factory=dict)
    inspections: dict = field(default_factory=lambda: defaultdict(list))
    collectives: dict = field(default_factory=dict)
    kills: list = field(default_factory=list)
    world_sizes: list = field(default_factory=list)
    # For each generation, this is the furthest step that any of its members had completed, and the steps that it took.
    # Each is a pair of the number of rollbacks before the step, and the step's own number.
    steps_held: list = field(default_factory=list)
    steps_taken: dict = field(default_factory=lambda: defaultdict(set))
    # This is the message of the error that ended the run, if one did.
    failure: str = ""


class Generation(NamedTuple):
    number: int
    slots: list[int]
    kill: Kill | None
    # The group asks to be formed anew after this step, if there is one.
    regroup_after: tuple[int, int] | None
