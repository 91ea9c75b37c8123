"""Checks that the sources of one embodiment, and the run that its weights come from, mean the same by each dimension.

Sources whose names show another order are put in the embodiment's order. Any other disagreement is only warned of,
because the data does not say how to mend it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from raytrain_app.core.notes import Note
from raytrain_app.core.robot import Robot
from raytrain_app.data.robot import names
from raytrain_app.data.robot.frames import VECTORS
from raytrain_app.data.source import PreparedSource
from raytrain_app.errors import JobError, format_list

EARLIER_RUN = "the run that the weights come from"


def check_widths(name: str, sources: Sequence[PreparedSource], earlier_robot: Robot | None) -> None:
    """Raises unless an embodiment's sources, and the earlier run's robot, agree on the widths of state and action."""
    for vector in VECTORS:
        width_by_source = {source.name: source.width(vector) for source in sources}
        if len(set(width_by_source.values())) > 1:
            widths = format_list(f"{width} in {source_name}" for source_name, width in width_by_source.items())
            raise JobError(
                f"The sources of the embodiment {name} differ in the width of their {vector}: {widths}. "
                "Give each its own `embodiment`."
            )
        if earlier_robot is None:
            continue
        width = sources[0].width(vector)
        earlier_width = getattr(earlier_robot, vector).width
        if width != earlier_width:
            raise JobError(
                f"{name}'s {vector} has {width} values, and had {earlier_width} in the run that "
                "the weights come from. Give this source a new `embodiment`."
            )


def embodiment_names(sources: Sequence[PreparedSource], earlier_robot: Robot | None) -> dict[str, list[str]]:
    """Returns the names of the dimensions of each vector that has them."""
    found = {vector: _naming_authority(sources, earlier_robot, vector) for vector in VECTORS}
    return {vector: authority[1] for vector, authority in found.items() if authority}


def _naming_authority(
    sources: Sequence[PreparedSource], earlier_robot: Robot | None, vector: str
) -> tuple[str, list[str]] | None:
    """Returns whose names count, and those names: the earlier run's, or else a source's, if possible a trained one."""
    earlier_names = getattr(earlier_robot, f"{vector}_names", None)
    if earlier_names:
        return EARLIER_RUN, earlier_names
    for source in sorted(sources, key=lambda source: not len(source.training)):
        if vector in source.names:
            return source.name, source.names[vector]
    return None


def align_sources(
    name: str, sources: Sequence[PreparedSource], earlier_robot: Robot | None, is_new_run: bool, notes: list[Note]
) -> list[PreparedSource]:
    """Returns the sources with their dimensions in the embodiment's order, as far as their names show it."""
    aligned = list(sources)
    for vector in VECTORS:
        authority = _naming_authority(sources, earlier_robot, vector)
        if authority is None:
            continue
        owner, expected_names = authority
        # A run that recorded no names has learnt each source in the order in which it is stored.
        may_reorder = is_new_run or earlier_robot is None or owner == EARLIER_RUN
        for index, source in enumerate(aligned):
            own_names = source.names.get(vector)
            if own_names is None or own_names == expected_names:
                continue
            matches = names.match_names(expected_names, own_names)
            order = _complete_order(matches, width=len(own_names))
            if order is None:
                notes += _other_names_notes(source, vector, expected_names, matches=matches, owner=owner)
            elif order != sorted(order):
                text = f"its {vector} has the dimensions of {owner} in another order, by their names."
                if may_reorder:
                    aligned[index] = _reordered(source, vector, order)
                    text += f" They are read in the order of {name}: {format_list(expected_names, 8)}."
                else:
                    text += " This run has mixed them up from its start, and goes on doing so. Use a new run.name."
                notes.append(Note(text).about(source.name))
    return aligned


def _complete_order(matches: Mapping[int, int], width: int) -> list[int] | None:
    if len(matches) < width:
        return None
    return [matches[dimension] for dimension in range(width)]


def _other_names_notes(
    source: PreparedSource, vector: str, expected_names: list[str], matches: Mapping[int, int], owner: str
) -> list[Note]:
    own_names = source.names[vector]
    differing = []
    for dimension, (own, expected) in enumerate(zip(own_names, expected_names, strict=True)):
        has_moved = matches.get(dimension, dimension) != dimension
        is_telling = own != expected and not names.is_generic(own) and not names.is_generic(expected)
        if has_moved or (is_telling and dimension not in matches):
            differing.append(dimension)
    if not differing:
        return []
    expected_list = format_list((expected_names[dimension] for dimension in differing), 4)
    text = (
        f"{vector} {names.format_dimensions(differing, own_names)} are pooled by position with {expected_list} of "
        f"{owner}. If they are not the same, give this source its own `embodiment`."
    )
    return [Note(text).about(source.name)]


def _reordered(source: PreparedSource, vector: str, order: list[int]) -> PreparedSource:
    def moved(dimensions: Sequence[int]) -> list[int]:
        # A dimension that does not exist stays, so that it is refused later.
        return [order.index(dimension) if dimension in order else dimension for dimension in dimensions]

    relative = source.relative
    if vector == "action" and relative is not None:
        relative = moved(relative)
    angles = source.angles
    if angles is not None:
        angles = {**angles, vector: moved(angles[vector])}
    return replace(
        source,
        orders={**source.orders, vector: order},
        names={**source.names, vector: [source.names[vector][position] for position in order]},
        relative=relative,
        angles=angles,
    )


def similar_name_warnings(embodiments: Sequence[str]) -> list[str]:
    """Returns a warning for each group of embodiments that are probably one robot, spelt in several ways."""
    spellings_by_stem = defaultdict(list)
    for name in embodiments:
        # LeRobot calls the same arm both `so100` and `so100_follower`.
        stem = re.sub(r"[\W_]|follower", "", name.casefold())
        spellings_by_stem[stem].append(name)
    return [
        f"{format_list(spellings)} may be one robot. To share its layers, give their sources one `embodiment`."
        for spellings in spellings_by_stem.values()
        if len(spellings) > 1
    ]
