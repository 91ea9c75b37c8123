"""Chooses the values of each trial. They follow from the seed and the earlier trials, so no state is stored."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from raytrain_app.errors import JobError
from raytrain_app.sweeps.file import Dimension, Sweep
from raytrain_app.sweeps.trial_log import TrialRecord

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution
    from optuna.trial import FrozenTrial

# Optuna draws this many trials at random before it starts to model the results.
_OPTUNA_STARTUP_TRIALS = 5


def propose(sweep: Sweep, trial_index: int, earlier_trials: Iterable[TrialRecord]) -> dict[str, Any]:
    """Returns a value for each swept key, in the order of the sweep file. `trial_index` counts from 0."""
    rng = np.random.default_rng([sweep.seed, trial_index])
    sampled_space = {key: dimension for key, dimension in sweep.space.items() if not dimension.grid}
    if sweep.search == "optuna":
        optuna_seed = int(rng.integers(2**32))
        params = _ask_optuna(sampled_space, earlier_trials, mode=sweep.mode, seed=optuna_seed)
    else:
        params = {key: _draw(dimension, rng) for key, dimension in sampled_space.items()}
    params.update(_grid_point(sweep.space, trial_index))
    return {key: params[key] for key in sweep.space}


def require_search_library(sweep: Sweep) -> None:
    """Raises JobError if the sweep needs Optuna and it is not installed. It also turns off Optuna's progress lines."""
    if sweep.search != "optuna":
        return
    try:
        import optuna
    except ImportError:
        raise JobError("`search: optuna` needs Optuna. Run `pip install optuna`.") from None
    optuna.logging.set_verbosity(optuna.logging.WARNING)


def _grid_point(space: dict[str, Dimension], trial_index: int) -> dict[str, Any]:
    """Returns the values of the grid keys. They count up like the digits of a number, with the last key fastest."""
    params = {}
    quotient = trial_index
    for key, dimension in reversed(space.items()):
        if dimension.grid:
            quotient, position = divmod(quotient, len(dimension.grid))
            params[key] = dimension.grid[position]
    return params


def _draw(dimension: Dimension, rng: np.random.Generator) -> Any:
    if dimension.choice:
        position = rng.integers(len(dimension.choice))
        return dimension.choice[position]
    low, high = dimension.values
    if dimension.randint:
        return int(rng.integers(low, high))
    if dimension.loguniform:
        return math.exp(rng.uniform(math.log(low), math.log(high)))
    return rng.uniform(low, high)


def _ask_optuna(
    space: Mapping[str, Dimension], earlier_trials: Iterable[TrialRecord], mode: str, seed: int
) -> dict[str, Any]:
    """Builds a new study from the trials that have ended, and returns its next suggestion."""
    import optuna

    distributions = {key: _optuna_distribution(dimension) for key, dimension in space.items()}
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_OPTUNA_STARTUP_TRIALS)
    study = optuna.create_study(direction="minimize" if mode == "min" else "maximize", sampler=sampler)
    for record in earlier_trials:
        if record.is_final:
            study.add_trial(_optuna_trial(record, space, distributions))

    suggestion = study.ask(distributions).params
    params = {}
    for key, dimension in space.items():
        params[key] = dimension.choice[suggestion[key]] if dimension.choice else suggestion[key]
    return params


def _optuna_distribution(dimension: Dimension) -> "BaseDistribution":
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if dimension.choice:
        # Optuna accepts only scalars, and a choice may be a list. Optuna therefore chooses a position.
        return CategoricalDistribution(range(len(dimension.choice)))
    low, high = dimension.values
    if dimension.randint:
        # Optuna's range includes its upper end, and a sweep's range does not.
        return IntDistribution(low, high - 1)
    return FloatDistribution(low, high, log=dimension.kind == "loguniform")


def _optuna_trial(
    record: TrialRecord, space: Mapping[str, Dimension], distributions: dict[str, "BaseDistribution"]
) -> "FrozenTrial":
    from optuna.trial import TrialState, create_trial

    params = {}
    for key, dimension in space.items():
        value = record.params[key]
        params[key] = dimension.choice.index(value) if dimension.choice else value
    if record.status == "finished":
        return create_trial(params=params, distributions=distributions, value=record.metric)

    # A stopped or diverged trial counts as pruned. Optuna ranks those below all finished ones, by how far they got.
    metric_by_step = {} if record.metric is None else {record.steps: record.metric}
    return create_trial(
        params=params, distributions=distributions, state=TrialState.PRUNED, intermediate_values=metric_by_step
    )
