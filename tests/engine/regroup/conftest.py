import pytest

from tests.engine.regroup.scenarios import SCENARIOS
from tests.support.regrouping.coordinator import run_with_kills


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """Returns a function that gives the outcome of a scenario in which no worker is lost."""
    outcomes = {}

    def outcome_of(name):
        if name not in outcomes:
            outcomes[name] = run_with_kills(SCENARIOS[name], tmp_path_factory.mktemp(name) / "run")
        return outcomes[name]

    return outcome_of
