"""Finds the dimension of the state that each dimension of the action commands.

The names, or else the positions, say which pairs to expect, and the values decide. A pair is judged by its *ratio*:
the action's distance from the state, divided by the action's distance from its own mean.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raytrain_app.core.robot import Angle, Counterpart, subtract, unwrap, wrap
from raytrain_app.data.robot import names
from raytrain_app.data.robot.frames import Steps

# An action dimension follows a state dimension if their ratio is below this.
_MAX_TRACKING_RATIO = 0.5
# These are the limits for a pair in different units, when it is expected and when it is not.
_MAX_EXPECTED_CONVERTED_RATIO = 0.6
_MAX_CONVERTED_RATIO = 0.3
# A pair that is not expected, or that needs a conversion, must be this many times closer than its rival.
_SURPRISE_FACTOR = 2
_DISTANCE_CAP_QUANTILE = 0.99
# With fewer frames, dimensions agree by chance too often for the values to overrule the names and the positions.
_MIN_FRAMES = 32
_MAX_FRAMES = 2000
# This many state dimensions are tried for each action dimension, by distance and again by correlation.
_SHORTLIST = 3
_MIN_RATE_CORRELATION = 0.6
# A fitted gain within this fraction of a usual one is taken to be that one.
_GAIN_TOLERANCE = 0.05
_USUAL_GAINS = (1.0, math.degrees(1), math.radians(1), 10.0, 0.1, 100.0, 0.01, 1000.0, 0.001)


@dataclass(frozen=True)
class Pairing:
    """How an action relates to its state. Each list is in the order of the action's dimensions."""

    counterparts: list[Counterpart]
    # These dimensions stay close to their counterpart, and have its units.
    tracked: list[int]
    # These dimensions command a velocity or a change.
    rates: list[int]
    # These dimensions follow another part of the state than the one that has their name.
    misnamed: list[int]


class _Candidate(NamedTuple):
    cost: float
    counterpart: Counterpart
    is_tracked: bool


def follows(commands: np.ndarray, positions: np.ndarray, mean: float, period: float | None = None) -> bool:
    """Returns whether the commands stay close to the positions, as a joint's target does."""
    return tracking_ratio(commands, positions, mean=mean, period=period) < _MAX_TRACKING_RATIO


def tracking_ratio(commands: np.ndarray, positions: np.ndarray, mean: float, period: float | None = None) -> float:
    """Returns the ratio of one pair. It is infinite if the commands never leave their mean."""
    is_finite = np.isfinite(positions) & np.isfinite(commands)
    if not is_finite.any():
        return math.inf
    commands = commands[is_finite].astype(np.float64)
    distance_from_mean = _robust_distance(commands - mean, period)
    if not distance_from_mean:
        return math.inf
    return _robust_distance(commands - positions[is_finite], period) / distance_from_mean


def _robust_distance(differences: np.ndarray, period: float | None) -> float:
    """Returns the mean absolute difference, with the largest differences capped.

    Glitches would swamp a plain mean, and a median would miss a joint that is mostly at rest.
    """
    distances = np.abs(differences if period is None else wrap(differences, period))
    return float(np.minimum(distances, np.quantile(distances, _DISTANCE_CAP_QUANTILE)).mean())


class Matcher:
    """Pairs an action's dimensions with a state's. `labels` and `angles` have the keys `state` and `action`."""

    def __init__(
        self,
        state: Steps,
        action: np.ndarray,
        labels: Mapping[str, Sequence[str]],
        angles: Mapping[str, Sequence[Angle]],
    ) -> None:
        rows = np.linspace(0, len(action) - 1, min(len(action), _MAX_FRAMES)).round().astype(int)
        self._has_enough_frames = len(rows) >= _MIN_FRAMES
        self._labels = labels
        self._angles = angles
        self._state_periods = {angle.dimension: angle.period for angle in angles["state"]}
        self._action_periods = {angle.dimension: angle.period for angle in angles["action"]}
        self._state = _cleaned(unwrap(state.values[rows], angles["state"]))
        self._action = _cleaned(unwrap(action[rows], angles["action"]))
        self._change = _cleaned(subtract(state.following[rows], state.values[rows], angles["state"]))
        self._correlations = _correlations(self._action, self._state)
        self._named = names.match_names(labels.get("action"), labels.get("state"))

    def pair(self, state: np.ndarray, action: np.ndarray, means: Sequence[float], constant: Sequence[int]) -> Pairing:
        """`state` and `action` are the frames that the action's `means` and `constant` dimensions come from."""
        state = unwrap(state, self._angles["state"])
        moving = [dimension for dimension in range(action.shape[1]) if dimension not in constant]
        nearest = {dimension: self._nearest(dimension) for dimension in moving}
        candidates = []
        for dimension in moving:
            expected = self._expected(dimension)
            if expected is not None:
                period = self._action_periods.get(dimension)
                is_tracked = follows(action[:, dimension], state[:, expected], mean=means[dimension], period=period)
                if is_tracked and not self._is_swapped(dimension, expected, nearest):
                    candidates.append(_Candidate(-1, Counterpart(action=dimension, state=expected), is_tracked=True))
                    continue
            candidates += self._candidates(dimension, expected, nearest[dimension])
        for dimension in constant:
            expected = self._expected(dimension)
            if expected is not None and np.allclose(self._state[:, expected], means[dimension]):
                candidates.append(_Candidate(math.inf, Counterpart(action=dimension, state=expected), is_tracked=False))

        chosen = _choose(candidates)
        # A velocity may resemble a position by chance, so only a pair that tracks or is named outranks it.
        settled = {dimension for dimension, each in chosen.items() if each.is_tracked or self._is_named(each)}
        rates = [dimension for dimension in moving if dimension not in settled and self._is_rate(dimension)]
        kept = [chosen[dimension] for dimension in sorted(chosen) if dimension not in rates]
        return Pairing(
            counterparts=[each.counterpart for each in kept],
            tracked=[each.counterpart.action for each in kept if each.is_tracked],
            rates=rates,
            misnamed=[each.counterpart.action for each in kept if self._is_misnamed(each)],
        )

    def _expected(self, dimension: int) -> int | None:
        """Returns the state dimension of the same name, or else that of the same position if no name claims it."""
        if dimension in self._named:
            return self._named[dimension]
        is_free = dimension < self._state.shape[1] and dimension not in self._named.values()
        return dimension if is_free else None

    def _is_named(self, candidate: _Candidate) -> bool:
        return self._has_telling_name(candidate) and not self._is_misnamed(candidate)

    def _is_misnamed(self, candidate: _Candidate) -> bool:
        pair = candidate.counterpart
        return self._has_telling_name(candidate) and self._named[pair.action] != pair.state

    def _has_telling_name(self, candidate: _Candidate) -> bool:
        dimension = candidate.counterpart.action
        return dimension in self._named and not names.is_generic(self._labels["action"][dimension])

    def _nearest(self, dimension: int) -> list[int]:
        """Returns the few state dimensions that are nearest to an action dimension, with the nearest first."""
        if not self._has_enough_frames:
            return []
        differences = self._state - self._action[:, [dimension]]
        if dimension in self._action_periods:
            differences = wrap(differences, self._action_periods[dimension])
        return np.argsort(np.abs(differences).mean(axis=0), kind="stable")[:_SHORTLIST].tolist()

    def _is_swapped(self, dimension: int, expected: int, nearest: Mapping[int, list[int]]) -> bool:
        """Tells apart joints that move nearly alike: another is far closer, and the expected one has another suitor."""
        has_suitor = any(other != dimension and shortlist[:1] == [expected] for other, shortlist in nearest.items())
        if not has_suitor:
            return False
        best_ratio = self._ratio(Counterpart(action=dimension, state=nearest[dimension][0]))
        return _SURPRISE_FACTOR * best_ratio < self._ratio(Counterpart(action=dimension, state=expected))

    def _candidates(self, dimension: int, expected: int | None, nearest: list[int]) -> list[_Candidate]:
        shortlist = [] if expected is None else [expected]
        if self._has_enough_frames:
            shortlist += nearest
            shortlist += np.argsort(-np.abs(self._correlations[dimension]), kind="stable")[:_SHORTLIST].tolist()
            shortlist += self._state_periods
        # A pair that the names or equal widths vouch for need only be better than the mean.
        is_vouched_for = dimension in self._named or self._state.shape[1] == self._action.shape[1]
        if not is_vouched_for and not self._has_enough_frames:
            return []
        candidates = []
        for position in dict.fromkeys(shortlist):
            is_expected = position == expected
            surprise = 1 if is_expected else _SURPRISE_FACTOR
            plain = Counterpart(action=dimension, state=position)
            ratio = self._ratio(plain)
            is_tracked = ratio < _MAX_TRACKING_RATIO and not is_expected
            if ratio < (1 if is_expected and is_vouched_for else _MAX_TRACKING_RATIO):
                candidates.append(_Candidate(surprise * ratio, plain, is_tracked=is_tracked))
            if is_tracked or not self._has_enough_frames:
                continue
            for converted in self._conversions(dimension, position):
                ratio = self._ratio(converted)
                if ratio < (_MAX_EXPECTED_CONVERTED_RATIO if is_expected else _MAX_CONVERTED_RATIO):
                    candidates.append(_Candidate(surprise * _SURPRISE_FACTOR * ratio, converted, is_tracked=False))
        return candidates

    def _ratio(self, pair: Counterpart) -> float:
        commands = self._action[:, pair.action]
        positions = pair.convert(self._state[:, pair.state])
        if pair.levels is not None and commands.std():
            # A switch is wrong only now and then, so capping its errors would hide them.
            return float(np.abs(commands - positions).mean() / np.abs(commands - commands.mean()).mean())
        return tracking_ratio(commands, positions, mean=commands.mean(), period=self._action_periods.get(pair.action))

    def _conversions(self, dimension: int, position: int) -> list[Counterpart]:
        """Returns the changes of unit, origin and sign that may turn a state dimension into an action dimension."""
        commands = self._action[:, dimension]
        measured = self._state[:, position]
        if not self._correlations[dimension, position]:
            return []
        period = self._action_periods.get(dimension)
        if period is not None and position in self._state_periods:
            gains = [sign * period / self._state_periods[position] for sign in (1, -1)]
        else:
            size = commands.std() / measured.std()
            size = next((usual for usual in _USUAL_GAINS if abs(size / usual - 1) < _GAIN_TOLERANCE), size)
            gains = [math.copysign(size, self._correlations[dimension, position])]
        distinct = np.unique(commands)
        levels = (float(distinct[0]), float(distinct[1])) if len(distinct) == 2 else None

        conversions = []
        for gain in gains:
            residuals = commands - gain * measured
            if period is not None:
                residuals = residuals[0] + wrap(residuals - residuals[0], period)
            offset = float(residuals.mean() if period is None else wrap(residuals.mean(), period))
            if abs(offset) < residuals.std() / 2:
                offset = 0
            conversions.append(Counterpart(action=dimension, state=position, gain=gain, offset=offset, levels=levels))
        return conversions

    def _is_rate(self, dimension: int) -> bool:
        """A rate is named as one, or it is proportional to the change that follows in some state dimension."""
        label = self._labels["action"][dimension] if "action" in self._labels else ""
        commands = self._action[:, [dimension]]
        # A gripper's switch may be stored in a column of velocities.
        if names.is_gripper(label) and len(np.unique(commands)) <= 2:
            return False
        if names.is_rate(label):
            return True
        if not self._has_enough_frames:
            return False
        (correlations,) = _correlations(commands, self._change)
        position = np.abs(correlations).argmax()
        correlation = correlations[position]
        change = self._change[:, position]
        next_state = self._state[:, [position]] + change[:, None]
        if abs(correlation) <= max(_MIN_RATE_CORRELATION, abs(_correlations(commands, next_state).item())):
            return False
        command_at_rest = commands.mean() - correlation * commands.std() / change.std() * change.mean()
        return bool(abs(command_at_rest) < commands.std() / 2)


def _choose(candidates: Sequence[_Candidate]) -> dict[int, _Candidate]:
    """Takes the cheapest candidates first, and uses each dimension of the state only once if it can."""
    chosen: dict[int, _Candidate] = {}
    used_positions = set()
    candidates = sorted(candidates, key=lambda candidate: candidate.cost)
    for candidate in candidates:
        pair = candidate.counterpart
        if pair.action not in chosen and pair.state not in used_positions:
            chosen[pair.action] = candidate
            used_positions.add(pair.state)
    # Two fingers may be commanded apart and measured as one. Both are held by it, but only the first is relative to it.
    for candidate in candidates:
        if candidate.is_tracked:
            chosen.setdefault(candidate.counterpart.action, candidate._replace(is_tracked=False))
    return chosen


def _cleaned(values: np.ndarray) -> np.ndarray:
    """Replaces the values that are not finite with their dimension's median, and clips the rarest extremes."""
    values = np.array(values, np.float64)
    for dimension in np.flatnonzero(~np.isfinite(values).all(axis=0)):
        column = values[:, dimension]
        is_finite = np.isfinite(column)
        column[~is_finite] = np.median(column[is_finite]) if is_finite.any() else 0
    low, high = np.quantile(values, [0.002, 0.998], axis=0, method="nearest")
    return np.clip(values, low, high)


def _correlations(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns the correlation of each column of `left` with each of `right`. It is 0 for a constant column."""

    def standardised(values: np.ndarray) -> np.ndarray:
        deviations = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)
        return (values - values.mean(axis=0)) / deviations

    return standardised(left).T @ standardised(right) / len(left)
