"""Closed-loop success on Meta-World's MT10 with its own instructions, and with rewordings of them.

python jobs/mt10.py data/mt10
python -m benchmarks.rewordings data/mt10 [task.model_args.text_encoder=NAME ...]

It trains in its own process, without Ray. A language model wrote the rewordings, and no policy trains on them.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import raytrain_app
from jobs.mt10 import INSTRUCTIONS, MetaWorld
from raytrain_app.config.jobfile import parse_overrides, read_job
from raytrain_app.core.sim import wilson_interval
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.inference import Trained
from raytrain_app.job.resolver import resolve
from raytrain_app.models.text_encoder import PretrainedText
from tests.support.jobs import trainer_io

REWORDINGS = {
    "reach": [
        "move the gripper to the target",
        "bring your hand to the goal position",
        "go to the marked point",
        "touch the target",
        "get to the goal",
    ],
    "push": [
        "slide the puck over to the target",
        "shove the disc to the marked spot",
        "nudge the cylinder along the table to the goal",
        "push the object until it is on the target",
        "scoot the puck to its destination",
    ],
    "pick-place": [
        "lift the puck and put it on the target",
        "grab the disc and carry it to the goal",
        "grasp the object and set it down at the marked spot",
        "take the puck and drop it off at the target",
        "pick the cylinder up and move it to the destination",
    ],
    "door-open": [
        "pull the door open",
        "swing the door wide",
        "get the door open",
        "please open up that door",
        "tug the handle so that the door opens",
    ],
    "drawer-open": [
        "pull the drawer out",
        "slide the drawer open",
        "get the drawer open",
        "please open up that drawer",
        "draw out the drawer by its handle",
    ],
    "drawer-close": [
        "shut the drawer",
        "push the drawer in",
        "slide the drawer closed",
        "please close up that drawer",
        "get the drawer shut",
    ],
    "button-press-topdown": [
        "push the button down",
        "hit the button from the top",
        "depress the switch",
        "tap the red button",
        "press down on the knob",
    ],
    "peg-insert-side": [
        "put the peg in the hole from the side",
        "slot the pin into the box",
        "stick the rod in horizontally",
        "fit the peg into the side hole",
        "slide the dowel into the opening",
    ],
    "window-open": [
        "slide the window open",
        "get the window open",
        "please open up that window",
        "push the pane aside to open it",
        "let some air in through the window",
    ],
    "window-close": [
        "shut the window",
        "slide the window closed",
        "please close up that window",
        "get the window shut",
        "push the pane back to close it",
    ],
}
# These mean none of the ten tasks.
UNRELATED = [
    "fold the towel",
    "pour water into the cup",
    "wipe the table",
    "stack the blocks",
    "what is the weather today",
    "turn on the tap",
    "hammer the nail",
    "sweep the floor",
    "throw the ball",
    "peel a banana",
]
_FIRST_SEED = 100_000


class TimedTrainer(Trainer):
    """Measures the CPU time of each step. A callback would add the cost of guarding the model against it."""

    seconds: tuple[float, ...] = ()

    def _take_step(self, *batches: Any) -> Any:
        start = time.thread_time()
        result = super()._take_step(*batches)
        self.seconds += (time.thread_time() - start,)
        return result


def train(data: Path, storage: Path, overrides: list[str]) -> Trained:
    job = {
        "run": {"storage": str(storage)},
        "task": {"use": "policy"},
        "data": {"sources": [{"path": str(data)}]},
        "train": {"batch_size": 128, "steps": 1000, "validate_every": 1000},
    }
    resolved = resolve(read_job(job, parse_overrides(overrides)))
    folder = storage / "run"
    folder.mkdir()
    io = trainer_io(resolved, DataShard(), folder)
    trainer = TimedTrainer(resolved.build_task(), resolved.config, torch.device("cpu"), io)
    trainer.run()
    print(f"A step takes {1000 * np.median(trainer.seconds):.2f} ms of CPU time at the median.", flush=True)
    return raytrain_app.load(folder / "final")


def succeeds(policy: Trained, env: MetaWorld, text: str, seed: int) -> bool:
    controller = policy.controller(seed=seed)
    state, _ = env.reset(seed=seed)
    is_success = is_out_of_time = False
    while not (is_success or is_out_of_time):
        state, _, is_success, is_out_of_time, _ = env.step(controller.act(state, text=text))
    return is_success


def is_warned_of(policy: Trained, env: MetaWorld, text: str) -> bool:
    with warnings.catch_warnings(record=True, action="always") as caught:
        policy.controller().act(env.reset(seed=_FIRST_SEED)[0], text=text)
    return any(text in str(each.message) for each in caught)


def report(name: str, policy: Trained, envs: dict[str, MetaWorld], texts_by_task: dict[str, list[str]]) -> None:
    """Runs an episode for each text. Each has its own goal, which is the same for every policy."""
    counts = {}
    for task, texts in texts_by_task.items():
        with warnings.catch_warnings(action="ignore"):
            attempts = enumerate(texts, start=_FIRST_SEED)
            counts[task] = sum(succeeds(policy, envs[task], text, seed) for seed, text in attempts)
    successes = sum(counts.values())
    total = sum(map(len, texts_by_task.values()))
    low, high = wilson_interval(successes, total)
    print(f"{name}: {successes} of {total} (95% interval {low:.0%} to {high:.0%}) {counts}", flush=True)


def list_doubtful_texts(policy: Trained, env: MetaWorld) -> None:
    """Prints each text that `predict` warns of, or that is nearest to the instruction of another task."""
    for task, texts in (REWORDINGS | {"unrelated": UNRELATED}).items():
        for text in texts:
            nearest = policy.model.text.nearest(text, list(INSTRUCTIONS.values())).text
            has_warning = is_warned_of(policy, env, text)
            if has_warning or nearest != INSTRUCTIONS.get(task):
                print(f"  {task}: {text!r} is nearest to {nearest!r}. Warning: {has_warning}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--episodes", type=int, default=1, help="for each rewording")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as storage:
        policy = train(arguments.data, Path(storage), arguments.overrides)

    envs = {task: MetaWorld(task) for task in INSTRUCTIONS}
    reworded = {task: texts * arguments.episodes for task, texts in REWORDINGS.items()}
    report("Reworded", policy, envs, reworded)
    if isinstance(policy.model.text, PretrainedText):
        list_doubtful_texts(policy, envs["reach"])
    report("Original", policy, envs, {task: [INSTRUCTIONS[task]] * len(texts) for task, texts in reworded.items()})


if __name__ == "__main__":
    main()
