"""Inspecting a LeRobot folder."""

from collections import Counter, defaultdict

import numpy as np

from raytrain_app.config.schema import Source
from raytrain_app.data.formats.lerobot import BOOKKEEPING, LeRobotReader, SourceFile, read_file
from raytrain_app.data.formats.lerobot_meta import Metadata
from raytrain_app.data.formats.parquet import is_numeric, open_parquet
from raytrain_app.data.robot import normalise
from raytrain_app.data.robot.statistics import format_ranges, tracked_dimensions
from raytrain_app.errors import JobError, format_list
from raytrain_app.inspection.camera import inspect_camera
from raytrain_app.inspection.findings import Findings, Values
from raytrain_app.utils.storage import Location

_VECTORS = {"state": "observation.state", "action": "action"}


class _Scan:
    """Reads each data file once. One that cannot be read costs only its episodes."""

    def __init__(self, reader: LeRobotReader) -> None:
        self.lengths: dict[int, int] = {}
        self.columns: dict[str, Values] = defaultdict(Values)
        self.widths: dict[str, int] = {}
        self.errors: list[str] = []
        self.drift = 0.0
        self.absent: set[str] = set()
        self.texts: set[str] = set()
        self._reader = reader
        for file in reader.parts:
            try:
                self._read(file)
            except JobError as error:
                self.errors.append(str(error))

    def _read(self, file: SourceFile) -> None:
        with open_parquet(file.location) as parquet:
            numeric = [field.name for field in parquet.schema_arrow if is_numeric(field.type)]
        self.absent |= {*BOOKKEEPING} - {*numeric}
        usual = {*_VECTORS.values()} <= {*numeric}
        names = (
            [*_VECTORS.values()]
            if usual
            else [name for name in numeric if name not in BOOKKEEPING and _reads(file, name)]
        )
        columns, tags = read_file(
            file, {"": names + ["timestamp"] * ("timestamp" in numeric and _reads(file, "timestamp"))}
        )
        episode, frame, times = tags["#episode"], tags["#frame"], columns.pop("timestamp", None)
        if not len(episode):
            return
        for name, values in columns.items():
            if self.widths.setdefault(name, values.shape[1]) != values.shape[1]:
                raise JobError(
                    f"{file.location}: {name} has {values.shape[1]} values, and {self.widths[name]} in earlier "
                    "episodes. Make another source of such episodes."
                )
        for name, values in columns.items():
            self.columns[name].add(values, lambda row: f"episode {episode[row]} frame {frame[row]}")
        self.lengths |= Counter(episode.tolist())
        self.texts |= {self._reader.texts[code] for code in np.unique(tags["#text"])}
        if times is not None and (fps := self._reader.metadata.fps):
            lag = times[:, 0] - frame / fps
            lag -= lag[np.searchsorted(episode, episode)]  # a clock need not start from zero
            self.drift = max(self.drift, float(np.abs(lag[np.isfinite(lag)]).max(initial=0)))


def _reads(file: SourceFile, name: str) -> bool:
    """A ragged or null column that nobody asked for is no fault."""
    try:
        read_file(file, {"": [name]})
    except JobError:
        return False
    return True


def inspect_robot(root: Location, findings: Findings) -> None:
    reader = LeRobotReader(root, Source(path=str(root)))
    metadata, scan = reader.metadata, _Scan(reader)
    if not scan.lengths:
        raise JobError(
            scan.errors[0] if scan.errors else f"{root} has only empty episodes. Record or download them again."
        )
    rate = f"{metadata.fps:g} frames a second" if metadata.fps else "no frame rate"
    findings.info(f"{root}: LeRobot {metadata.version}, robot {metadata.robot_type or 'not named'}, {rate}")
    findings.entry["embodiment"] = metadata.robot_type or root.name
    _counts(reader, scan, findings)
    for name, width in scan.widths.items():
        findings.info(f"  {name}: {width} wide")
    if texts := sorted(filter(None, scan.texts)):
        findings.info(f"  instructions: {len(texts)}, such as {texts[0][:100]!r}")
    cameras = [key for key in metadata.cameras if inspect_camera(metadata, key, scan.lengths, findings)]
    if cameras:
        findings.entry["cameras"] = cameras
    _values(metadata, scan, findings)


def _counts(reader: LeRobotReader, scan: _Scan, findings: Findings) -> None:
    metadata = reader.metadata
    for noun, found in (("episodes", len(scan.lengths)), ("frames", sum(scan.lengths.values()))):
        declared = metadata.info.get(f"total_{noun}")
        findings.info(f"  {noun}: {found:,} found, {declared} declared")
        if declared != found:
            findings.warn(
                f"info.json declares {declared} {noun}, and {found} were found. Training counts from the files."
            )
    if lost := [episode.number for episode in metadata.episodes if episode.number not in scan.lengths]:
        findings.warn(
            f"Episodes {format_ranges(lost)} are listed, but missing, empty or unreadable. {''.join(scan.errors[:1])}"
        )
        findings.entry["episodes"] = sorted(scan.lengths)
    if len(scan.lengths) == 1:
        findings.warn("With one episode, none can be held out.")
    listed = {file.location for file in reader.parts}
    if stray := [
        file for file in (metadata.root / "data").files() if file.name.endswith(".parquet") and file not in listed
    ]:
        findings.warn(f"Stray files that no episode names are ignored: {format_list(stray, 3)}.")


def _values(metadata: Metadata, scan: _Scan, findings: Findings) -> None:
    if scan.absent:
        findings.warn(f"There is no {format_list(sorted(scan.absent))} column. Training does without.")
    if metadata.fps and scan.drift > 0.5 / metadata.fps:
        findings.warn(
            f"Timestamps drift up to {scan.drift:.3g} s from frame number / fps. Video is aligned by frame number."
        )
    for name, values in scan.columns.items():
        for fault in values.faults(name):
            findings.warn(fault)
    if missing := {key: name for key, name in _VECTORS.items() if name not in scan.widths}:
        keys = " and ".join(f"`{key}`" for key in missing)
        findings.warn(
            f"There is no {' or '.join(missing.values())} column. Fill in {keys} from: {format_list(scan.widths, 100)}."
        )
        findings.entry.update({key: [] for key in missing})
        return
    state, action = (scan.columns[name].sample() for name in _VECTORS.values())
    if len(state) == len(action) and (tracked := tracked_dimensions(state, action, normalise.fit(action))):
        findings.info(
            f"Action dimensions {format_ranges(tracked)} follow the state's, so they are learnt relative to it."
        )
