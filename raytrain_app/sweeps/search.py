"""Which values a trial gets. They follow from the seed and the trials so far, so there is no state to store."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from raytrain_app.errors import JobError
from raytrain_app.sweeps.file import Dimension, Sweep
from raytrain_app.sweeps.trial_log import TrialRecord

_RANDOM_FIRST = 5  # trials before Optuna starts to model the results


def propose(sweep: Sweep, number: int, earlier: Iterable[TrialRecord]) -> dict[str, Any]:
    """Grid keys count up with the trial's number, the last one fastest."""
    random = np.random.default_rng([sweep.seed, number])
    drawn = {key: each for key, each in sweep.space.items() if not each.grid}
    if sweep.search == "optuna":
        params = _ask_optuna(sweep, drawn, earlier, int(random.integers(2**32)))
    else:
        params = {key: _draw(dimension, random) for key, dimension in drawn.items()}
    for key, dimension in reversed(sweep.space.items()):
        if dimension.grid:
            number, position = divmod(number, len(dimension.grid))
            params[key] = dimension.grid[position]
    return {key: params[key] for key in sweep.space}


def require_search(sweep: Sweep) -> None:
    if sweep.search == "optuna":
        try:
            import optuna
        except ImportError:
            raise JobError("`search: optuna` needs Optuna. Run `pip install optuna`.") from None
        optuna.logging.set_verbosity(optuna.logging.WARNING)


def _draw(dimension: Dimension, random: np.random.Generator) -> Any:
    if dimension.choice:
        return dimension.choice[random.integers(len(dimension.choice))]
    low, high = dimension.values
    if dimension.randint:
        return int(random.integers(low, high))
    return (
        math.exp(random.uniform(math.log(low), math.log(high))) if dimension.loguniform else random.uniform(low, high)
    )


def _ask_optuna(sweep: Sweep, space: dict[str, Dimension], earlier: Iterable[TrialRecord], seed: int) -> dict[str, Any]:
    import optuna
    from optuna import distributions as kinds
    from optuna.trial import TrialState, create_trial

    def kind(each: Dimension) -> kinds.BaseDistribution:
        if each.choice:  # by position, since Optuna takes only scalars
            return kinds.CategoricalDistribution(range(len(each.choice)))
        low, high = each.values
        if each.randint:
            return kinds.IntDistribution(low, high - 1)
        return kinds.FloatDistribution(low, high, log=bool(each.loguniform))

    distributions = {key: kind(each) for key, each in space.items()}
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_FIRST)
    study = optuna.create_study(direction=f"{sweep.mode}imize", sampler=sampler)
    for entry in (each for each in earlier if each.settled):
        params = {k: d.choice.index(entry.params[k]) if d.choice else entry.params[k] for k, d in space.items()}
        known: dict[str, Any] = {"params": params, "distributions": distributions}
        if entry.status == "finished":
            study.add_trial(create_trial(**known, value=entry.metric))
        else:  # Optuna ranks these below all finished ones, by how far they got
            reached = {} if entry.metric is None else {entry.steps: entry.metric}
            study.add_trial(create_trial(**known, state=TrialState.PRUNED, intermediate_values=reached))
    asked = study.ask(distributions).params
    return {key: each.choice[asked[key]] if each.choice else asked[key] for key, each in space.items()}
