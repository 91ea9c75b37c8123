"""Which errors of `TorchTrainer.fit` lead to another fit. These are Ray's own exceptions, but no cluster is started."""

import pytest
from ray.exceptions import ActorDiedError, OutOfMemoryError
from ray.train import ControllerError

from raytrain_app.runtime.driver.fit import describe_controller_death


@pytest.mark.parametrize("wrap", [lambda error: error, ControllerError], ids=["controller", "helper"])
def test_a_death_is_told_from_a_fault_in_the_controller(wrap):
    assert "ran out of memory" in describe_controller_death(wrap(OutOfMemoryError("Top 10 memory users")))
    assert describe_controller_death(wrap(ActorDiedError())) == "Ray Train's controller died"
    assert describe_controller_death(wrap(ValueError("a callback is broken"))) is None
