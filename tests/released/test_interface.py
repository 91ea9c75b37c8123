"""The release's public interface is part of today's. Additions pass, and any other change fails."""

import pytest

from tests.released import interface, support
from tests.released.compare import TOLERANCE, assert_kept, differences
from tests.released.release import TASKS, read_yaml, recorded
from tests.released.signatures import describe_signature
from tests.support.jobs import steady_metrics


def released(section):
    return recorded("interface.json")[section]


def test_commands_and_flags():
    assert_kept(released("commands"), interface.commands())


def test_job_keys_and_sweep_keys_with_their_defaults():
    assert_kept(released("job keys"), interface.job_keys())


@pytest.mark.slow
def test_the_packages_names_and_signatures():
    assert_kept(released("package"), interface.package())


def test_models_and_tasks_stay_importable():
    assert_kept(released("modules"), interface.modules(released("modules")))


def test_the_losses_that_a_job_can_name():
    assert_kept(released("named losses"), interface.named_losses(), 1e-6)


def test_the_default_models_have_exactly_the_same_tensors():
    assert interface.default_models() == released("default models")


@pytest.mark.slow
def test_what_train_and_load_return(copy, no_ray):
    assert_kept(released("returned"), interface.returned(copy))


@pytest.mark.slow
@pytest.mark.parametrize("layout", interface.LAYOUTS)
def test_what_a_users_task_is_handed(copy, layout):
    assert_kept(released("handed to a task")[layout], interface.handed_to_a_task(copy, layout), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_what_a_users_model_is_handed(copy, task):
    assert_kept(released("handed to a model")[task], interface.handed_to_a_model(copy, task))


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_new_run_starts_alike_and_has_the_same_metric_keys(copy, task):
    config, overrides = copy.job(f"finished/{task}")
    job = read_yaml(config)
    survivable = [fault for fault in job["guard"]["faults"] if fault["kind"] != "kill"]
    overrides |= {"run.name": "new", "guard.faults": survivable}
    folder = support.train_without_ray(config, overrides, job["scaling"]["workers"])
    assert_kept(released("stored keys")[task], interface.stored_keys(folder))
    assert_kept(steady_metrics(config.parent)[0], steady_metrics(folder)[0], 10 * TOLERANCE[task])


@pytest.mark.parametrize(
    ("today", "passes"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, new=0, *, c=2, other=0: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, renamed=1, *, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
    ],
)
def test_the_comparison_passes_only_changes_that_break_no_caller(today, passes):
    was = describe_signature(lambda a, b=1, *, c=2: None)
    assert (not list(differences(was, describe_signature(today)))) == passes
