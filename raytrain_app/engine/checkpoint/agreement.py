"""One collective that carries both the ranks' results and their errors."""

from collections.abc import Callable
from typing import Any, TypeVar

from raytrain_app.engine.parallel.group import Group, RankError

T = TypeVar("T")


def gather_results(group: Group, when: str, compute: Callable[[], T]) -> list[T]:
    """Returns every rank's result. Like `Group.sync_errors`, it raises on all ranks what `compute` raises on any."""
    failure = None
    result: Any = None
    try:
        result = compute()
    except Exception as error:
        failure = RankError.from_exception(error)
    outcomes = group.all_gather_object((failure, result))
    if any(each is not None for each, _ in outcomes):
        group.raise_if_any_failed(failure, when)
    return [each for _, each in outcomes]
