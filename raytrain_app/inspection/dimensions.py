"""Says how a robot's action relates to its state, by preparing some of its episodes as a job would."""

import math
import tempfile
from collections.abc import Sequence

from raytrain_app.config.data import Data, Source
from raytrain_app.core.notes import Note, warnings_of
from raytrain_app.core.robot import Counterpart
from raytrain_app.core.spec import Chunks
from raytrain_app.data.layouts.chunks import ChunkHandler
from raytrain_app.data.prepare import FilePreparer, run_in_process
from raytrain_app.data.robot import normalise
from raytrain_app.data.robot.counterparts import Pairing
from raytrain_app.data.robot.names import format_dimensions, format_ranges
from raytrain_app.data.robot.statistics import relate_dimensions
from raytrain_app.data.source import PreparedSource
from raytrain_app.inspection.scan import DatasetScan
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.storage import Location


def inspect_dimensions(root: Location, scan: DatasetScan, console: Console) -> None:
    """Prints what each action dimension commands, and warns of angles and of names that the values contradict."""
    spacing = math.ceil(scan.episode_lengths.total() / normalise.MAX_ROWS)
    episodes = sorted(scan.episode_lengths)[::spacing]
    source = Source(path=str(root), episodes=episodes, state=scan.vectors["state"], action=scan.vectors["action"])
    notes: list[Note] = []
    with tempfile.TemporaryDirectory() as cache:
        preparer = FilePreparer(
            source, root, ChunkHandler(Chunks(horizon=1), Data(sources=[source])), Location.of(cache)
        )
        prepared = preparer.prepare(run_in_process, validation_fraction=0, on_progress=console.info_throttled)
        pairing = relate_dimensions(prepared, notes)
        for line in _describe(pairing, prepared):
            console.info(line)
    for warning in warnings_of(notes):
        console.warn(warning)


def _describe(pairing: Pairing, source: PreparedSource) -> list[str]:
    tracked = [pair for pair in pairing.counterparts if pair.action in pairing.tracked]
    others = [pair for pair in pairing.counterparts if pair.action not in pairing.tracked]
    converted = [pair for pair in others if not pair.has_same_units]
    loose = [pair for pair in others if pair.has_same_units]
    explained = {*pairing.rates, *(pair.action for pair in pairing.counterparts)}
    unpaired = [dimension for dimension in range(source.width("action")) if dimension not in explained]
    descriptions = [
        (_actions(tracked), f"close to {_states(tracked)}, and learnt relative to that"),
        (_actions(converted), f"paired with {_states(converted)}, but in other units or from another origin"),
        (_actions(loose), f"paired with {_states(loose)}, but not learnt relative to that"),
        (pairing.rates, "a velocity or a change"),
        (unpaired, "no counterpart in the state"),
    ]
    labels = source.names.get("action")
    return [
        f"Action {format_dimensions(dimensions, labels)}: {text}." for dimensions, text in descriptions if dimensions
    ]


def _actions(pairs: Sequence[Counterpart]) -> list[int]:
    return [pair.action for pair in pairs]


def _states(pairs: Sequence[Counterpart]) -> str:
    """The positions are in the order of the action's dimensions."""
    positions = [pair.state for pair in pairs]
    if positions == _actions(pairs):
        return "the same place in the state"
    return f"state {format_ranges(positions)} (not the same place)"
