"""The one rule of comparison: all that the release had is still there, and more may have been added."""

import math

import torch
from safetensors.torch import load_file

from tests.released.release import read_json
from tests.support.jobs import lines, steady_metrics

# Another type of CPU rounds differently. A lost optimiser state or another order of samples costs far more than this.
TOLERANCE = {"policy": 1e-4, "supervised": 1e-4, "diffusion": 1e-4, "causal_lm": 2e-3}

# A list under one of these keys has a rule of its own. Any other list must keep its length and its order.
_LIST_RULES = {
    "at least": lambda was, now: all(each in now for each in was),
    "by position": lambda was, now: now[: len(was)] == was,
    "required ones": lambda was, now: all(each in was for each in now),
}


def differences(was, now, tolerance=0.0, where=""):
    """Yields a line for each thing in `was` that `now` has lost or changed."""
    if isinstance(was, dict) and isinstance(now, dict):
        for key, value in was.items():
            if key not in now:
                yield f"{where}/{key} is gone"
            elif key not in _LIST_RULES:
                yield from differences(value, now[key], tolerance, f"{where}/{key}")
            elif not _LIST_RULES[key](value, now[key]):
                yield f"{where}/{key} was {value}, and is {now[key]}"
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for position, pair in enumerate(zip(was, now, strict=True)):
            yield from differences(*pair, tolerance, f"{where}/{position}")
    elif isinstance(was, float) and isinstance(now, float | int):
        if not math.isclose(was, now, rel_tol=tolerance, abs_tol=tolerance):
            yield f"{where} was {was}, and is {now}"
    elif was != now:
        yield f"{where} was {was!r}, and is {now!r}"


def assert_kept(was, now, tolerance=0.0):
    found = list(differences(was, now, tolerance))
    assert not found, "\n".join(found[:30])


def assert_same_result(released, folder, tolerance):
    """Compares the weights, metrics, incidents and summary of two finished runs."""
    for export in ("final", "best"):
        files = sorted((released / export).glob("*.safetensors"))
        assert files
        for file in files:
            weights = load_file(folder / export / file.name)
            torch.testing.assert_close(weights, load_file(file), rtol=tolerance, atol=tolerance)
    assert_kept(steady_metrics(released), steady_metrics(folder), tolerance)
    assert_kept(_incidents(released), _incidents(folder))
    assert_kept(_summary(released) | {"format_version": 2}, _summary(folder), tolerance)


def _incidents(folder):
    """Their `detail` is a message, which may be reworded."""
    file = folder / "incidents.jsonl"
    return [each | {"detail": None} for each in lines(file)] if file.exists() else []


def _summary(folder):
    """Goodput and badput depend on the clock."""
    return read_json(folder / "summary.json") | {"goodput": None, "badput": None}
