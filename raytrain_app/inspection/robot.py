"""Inspects a LeRobot dataset."""

from typing import Any

from raytrain_app.config.data import Source
from raytrain_app.data.formats.lerobot import LeRobotReader
from raytrain_app.data.formats.lerobot_meta import Metadata, as_number
from raytrain_app.data.formats.lerobot_paths import visible_files
from raytrain_app.data.robot.names import format_ranges
from raytrain_app.errors import JobError, format_list
from raytrain_app.inspection.camera import describe_findings, inspect_camera
from raytrain_app.inspection.dimensions import inspect_dimensions
from raytrain_app.inspection.scan import DatasetScan
from raytrain_app.inspection.vector_choice import DEFAULT_COLUMNS
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.storage import Location

_MAX_INSTRUCTION_CHARS = 100
_MAX_STRAY_FILES_LISTED = 3
_MAX_COLUMNS_LISTED = 100
_MAX_ERRORS_LISTED = 20
# A source may name this many cameras.
_MAX_CAMERAS = 32
# Timestamps may drift by this fraction of a frame without a warning.
_MAX_DRIFT_FRAMES = 0.5


def inspect_robot(root: Location, console: Console) -> dict[str, Any] | None:
    """Prints what the dataset holds and what is wrong with it.

    Returns the keys that its source needs in a job, or None if the columns of the state or the action are unclear.
    """
    reader = LeRobotReader(root, Source(path=str(root)))
    metadata = reader.metadata
    scan = DatasetScan(reader)
    if not scan.episode_lengths:
        if scan.errors:
            raise JobError("\n".join(list(dict.fromkeys(scan.errors.values()))[:_MAX_ERRORS_LISTED]))
        raise JobError(f"{root} has no episodes, or only empty ones. Record or download them again.")

    frame_rate = f"{metadata.fps:g} frames a second" if metadata.fps else "no frame rate"
    console.info(f"{root}: LeRobot {metadata.version}, robot {metadata.robot_type or 'not named'}, {frame_rate}")
    source_keys: dict[str, Any] = {"embodiment": metadata.robot_type or root.name}
    _check_totals(metadata, scan, console)
    source_keys |= _check_episodes(scan, console)
    _check_stray_files(reader, console)
    for warning in describe_findings(scan.findings):
        console.warn(warning)
    _print_columns(scan, console)
    source_keys |= _check_cameras(metadata, scan, console)
    _check_values(metadata, scan, console)
    source_keys |= _check_state_and_action(scan, console)
    if not scan.has_vectors:
        return None
    inspect_dimensions(root, scan, console)
    return source_keys


def _check_totals(metadata: Metadata, scan: DatasetScan, console: Console) -> None:
    """Compares the numbers of episodes and frames in the files with those that info.json declares."""
    totals = {"episodes": len(scan.episode_lengths), "frames": sum(scan.episode_lengths.values())}
    for noun, actual_total in totals.items():
        declared_total = metadata.info.get(f"total_{noun}")
        console.info(
            f"  {noun}: {actual_total:,} found, {'none' if declared_total is None else declared_total} declared"
        )
        if declared_total is not None and as_number(declared_total) != actual_total:
            console.warn(
                f"info.json declares {declared_total} {noun}, and {actual_total} were found. "
                "Training counts from the files."
            )


def _check_episodes(scan: DatasetScan, console: Console) -> dict[str, Any]:
    """Warns of episodes that could not be read. If there are any, it returns an `episodes` key that leaves them out."""
    source_keys = {}
    if scan.errors:
        console.warn(f"Episodes {format_ranges(sorted(scan.errors))} are listed, but missing or unreadable.")
        errors = list(dict.fromkeys(error for _, error in sorted(scan.errors.items())))
        for error in errors[:_MAX_ERRORS_LISTED]:
            console.warn(error)
        if len(errors) > _MAX_ERRORS_LISTED:
            console.warn(f"There are {len(errors) - _MAX_ERRORS_LISTED:,} more such faults.")
        source_keys["episodes"] = sorted(scan.episode_lengths)
    if len(scan.episode_lengths) == 1:
        console.warn("With one episode, none can be held out.")
    return source_keys


def _check_stray_files(reader: LeRobotReader, console: Console) -> None:
    listed_files = {file.location for file in reader.data_files} | {each.file for each in reader.metadata.episodes}
    data_files = visible_files(reader.metadata.root / "data")
    stray_files = [file for file in data_files if file.name.endswith(".parquet") and file not in listed_files]
    if stray_files:
        names = format_list(stray_files, _MAX_STRAY_FILES_LISTED)
        console.warn(f"Stray files that no episode names are ignored: {names}.")


def _print_columns(scan: DatasetScan, console: Console) -> None:
    for name, width in scan.column_widths.items():
        console.info(f"  {name}: {width} wide")
    instructions = sorted(instruction for instruction in scan.instructions if instruction)
    if instructions:
        example = instructions[0][:_MAX_INSTRUCTION_CHARS]
        console.info(f"  instructions: {len(instructions)}, such as {example!r}")


def _check_cameras(metadata: Metadata, scan: DatasetScan, console: Console) -> dict[str, Any]:
    """Inspects every camera. If any are worth training on, it returns a `cameras` key that lists them."""
    usable_cameras = []
    for camera in metadata.cameras:
        is_usable = inspect_camera(metadata, camera, files=scan.files, console=console)
        if is_usable:
            usable_cameras.append(camera)
    return {"cameras": usable_cameras[:_MAX_CAMERAS]} if usable_cameras else {}


def _check_values(metadata: Metadata, scan: DatasetScan, console: Console) -> None:
    """Warns of missing bookkeeping columns, of timestamps that drift, and of faults in each column's values."""
    if scan.missing_columns:
        console.warn(f"There is no {format_list(sorted(scan.missing_columns))} column. Training does without.")
    if metadata.fps and scan.max_drift_s > _MAX_DRIFT_FRAMES / metadata.fps:
        console.warn(
            f"Timestamps drift up to {scan.max_drift_s:.3g} s from frame number / fps. "
            "A video that has one frame for each row is matched without them."
        )
    for name, column in scan.columns.items():
        for warning in column.describe_faults(name):
            console.warn(warning)


def _check_state_and_action(scan: DatasetScan, console: Console) -> dict[str, Any]:
    """Warns if the state or the action lacks its default column, and returns the keys that name the ones chosen."""
    source_keys = {}
    for vector, columns in scan.vectors.items():
        if columns == DEFAULT_COLUMNS[vector]:
            continue
        problem = f"There is no {DEFAULT_COLUMNS[vector][0]} column."
        if columns:
            names = format_list(columns, _MAX_COLUMNS_LISTED)
            console.warn(f"{problem} Going by the names, `{vector}` is {names}. Change it if that is wrong.")
            source_keys[vector] = columns
        else:
            candidates = format_list(scan.column_widths, _MAX_COLUMNS_LISTED) or "none that holds numbers"
            console.warn(f"{problem} Set `{vector}` to a list of columns from: {candidates}.")
    return source_keys
