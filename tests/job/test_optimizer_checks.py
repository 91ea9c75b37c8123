"""What the driver makes of the `optim` section, before any worker starts."""

from functools import partial

import pytest
import torch

from raytrain_app.config import live
from raytrain_app.config.jobfile import dump_job, parse_overrides, read_job
from raytrain_app.data.prepare import run_in_process
from raytrain_app.engine.optimizer import ScheduledOptimizer
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.unsharded import Unsharded
from raytrain_app.errors import JobError
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.sweeps.file import read_sweep
from raytrain_app.sweeps.preflight import Preflight
from tests.engine.optim.optimizers import HERE
from tests.support import datasets, toys
from tests.support.jobs import table_job


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return datasets.table(tmp_path_factory.mktemp("optim") / "t.parquet")


def job_with(table, keys):
    """`keys` is the inside of the `optim` section, in YAML's flow style."""
    return table_job(table, parse_overrides([f"optim={{{keys}}}"]))


def torch_optimizer(job):
    model = toys.TableNet()
    return ScheduledOptimizer(model, resolve(job).config, Unsharded(model, Group()), Group()).inner


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("name: adam", "optim.name: should be adamw, sgd, muon or a reference such as torch.optim:RMSprop"),
        ("name: 'torch.optim:RMSProp'", "Did you mean RMSprop?"),
        ("args: {beta: [0.9, 0.95]}", "optim.args.beta: adamw takes no such argument. Did you mean betas?"),
        ("args: {momentum: 0.9}", "optim.args.momentum: adamw takes no such argument"),
        ("args: {lr: 0.1}", "Move it to optim.lr"),
        ("args: {weight_decay: 0.1}", "Move it to optim.weight_decay"),
        ("args: {eps: tiny}", "optim.args.eps: should be a number, not 'tiny'"),
        ("args: {eps: 1e999}", "only finite numbers"),
        ("args: {amsgrad: maybe}", "optim.args.amsgrad: should be true or false"),
        ("args: {betas: 0.9}", "optim.args.betas: should be a list of 2, not 0.9"),
        ("args: {betas: [0.9, 2]}", "Invalid beta parameter"),
        ("name: sgd, args: {nesterov: true}", "Nesterov momentum requires a momentum"),
        ("name: muon, args: {ns_step: 3}", "Did you mean ns_steps?"),
        ("name: muon, args: {ns_steps: 2.5}", "optim.args: muon refuses"),
        ("groups: [{lr: 0.1}]", "optim.groups.0.match: this key is required"),
        ("groups: [{match: first}]", "nearest names are: first.weight, first.bias"),
        ("groups: [{match: 'first.*', lrr: 1}]", "optim.groups.0.lrr: adamw takes no such argument. Did you mean lr?"),
        ("groups: [{match: 'first.*', betas: [2, 2]}]", "optim.groups.0: adamw refuses"),
        ("groups: [{match: 'first.*', optimizer: muon}]", "goes with `optim.name: muon`"),
        ("lr: 1e-4, min_lr: 1e-3", "above optim.lr"),
        ("name: 'torch.optim:LBFGS'", "needs a closure"),
        ("name: 'torch.optim:SparseAdam'", "needs sparse gradients"),
        ("name: 'torch.optim:RMSprop', args: {alfa: 1}", "Did you mean alpha?"),
        ("name: 'torch.optim:RMSprop', groups: [{match: '*', momentun: 1}]", "Did you mean momentum?"),
        ("name: 'torch.optim:Rprop', weight_decay: 0.1", "takes no weight_decay"),
        ("name: 'torch:pi'", "cannot be called with the model's parameters"),
        (f"name: '{HERE}:ScheduleFree'", "train() and eval()"),
        (f"name: '{HERE}:returns_nothing'", "returned NoneType"),
        (f"name: '{HERE}:passes_on', args: {{epz: 1}}", "unexpected keyword argument 'epz'"),
        (f"name: '{HERE}:swallows', args: {{momentun: 1}}", "Did you mean momentum?"),
        (f"name: '{HERE}:Plain', groups: [{{match: '*', weight_decy: 1}}]", "Did you mean weight_decay?"),
    ],
)
def test_what_is_refused(table, keys, message):
    with pytest.raises(JobError) as refusal:
        resolve(job_with(table, keys))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ("schedule: constant, min_lr: 1e-5", "optim.min_lr has no effect"),
        ("decay_steps: 5", "optim.decay_steps has no effect"),
        ("schedule: wsd, decay_steps: 20", "the rate is never stable"),
        ("name: sgd, args: {dampening: 0.5}", "optim.args.dampening has no effect"),
        (f"name: '{HERE}:fixed_rate'", "optim.lr has no effect"),
        (f"name: '{HERE}:Plain', groups: [{{match: '*', rank: 4}}]", "optim.groups.0.rank is not among the defaults"),
        ("name: muon, schedule: wsd, min_lr: 1e-5, args: {momentum: 0.9, betas: [0.9, 0.95]}, groups: null", None),
        (f"name: '{HERE}:slower_biases'", None),
    ],
)
def test_what_is_warned_of(table, keys, warning):
    warnings = [text for text in resolve(job_with(table, keys)).warnings if "optim" in text]
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_numbers_arrive_as_numbers_and_survive_the_stored_job(table, tmp_path):
    overrides = ["optim.args.eps=1e-8", "optim.args.betas=[0,95e-2]", "optim.groups.0={match: 'first.*', eps: 1e-6}"]
    job = table_job(table, parse_overrides([*overrides, "optim.groups.0.lr=1e-5"]))
    (tmp_path / "job.yaml").write_text(dump_job(job))

    assert read_job(tmp_path / "job.yaml").optim == job.optim
    first, rest = torch_optimizer(job).param_groups
    assert (first["lr"], first["eps"], rest["eps"], rest["betas"]) == (1e-5, 1e-6, 1e-8, (0.0, 0.95))
    # This is what PyYAML makes of 1e-7.
    assert torch_optimizer(table_job(table, {"optim.args.eps": "1e-7"})).defaults["eps"] == 1e-7


def test_a_python_object_can_be_the_factory(table):
    objects = {}
    factories = [partial(torch.optim.RMSprop, alpha=0.5), partial(torch.optim.RMSprop, lr=0.5)]
    good, conflicting = (live.replace_objects({"optim.name": factory}, objects) for factory in factories)

    with live.registered(objects):
        assert torch_optimizer(table_job(table, good)).defaults["alpha"] == 0.5
        with pytest.raises(JobError, match="has lr bound to it"):
            resolve(table_job(table, conflicting))


def identity(table, keys):
    resolver = JobResolver(job_with(table, keys))
    resolver.prepare(run_in_process)
    return resolver.identity()


@pytest.mark.parametrize(
    ("before", "after", "changed_key"),
    [
        ("lr: 1", "lr: 2, weight_decay: 1, schedule: wsd, min_lr: 1", None),
        ("groups: [{match: '*', lr: 1}]", "groups: [{match: '*', lr: 2, weight_decay: 1}]", None),
        ("", "args: {amsgrad: true}", "optim.args"),
        ("", "groups: [{match: '*'}]", "optim.groups.0"),
        ("groups: [{match: '*'}]", "", "optim.groups.0"),
        ("groups: [{match: '*'}]", "groups: [{match: '*', eps: 1}]", "optim.groups.0"),
        ("name: 'torch.optim:SGD'", "name: 'torch.optim:SGD', lr: 2", None),
        ("name: 'torch.optim:SGD'", "name: 'torch.optim:SGD', weight_decay: 1", "optim.weight_decay"),
    ],
)
def test_a_change_that_could_not_take_effect_stops_a_resume(table, before, after, changed_key):
    changes = identity(table, after).changes_since(identity(table, before).values)
    assert [line.split(":")[0].strip() for line in changes.splitlines()] == ([changed_key] if changed_key else [])


def test_a_sweep_can_vary_the_arguments_and_a_groups_rate(table, tmp_path):
    (tmp_path / "job.yaml").write_text(dump_job(job_with(table, "groups: [{match: 'first.*'}]")))
    space = "{optim.args.eps: {grid: [1e-8, 1e-6]}, optim.args.betas: {choice: [[0.9, 95e-2]]}"
    (tmp_path / "sweep.yaml").write_text(f"job: job.yaml\nspace: {space}, optim.groups.0.lr: {{grid: [0, 1e-3]}}}}")

    preflight = Preflight(*read_sweep(str(tmp_path / "sweep.yaml"), {}))
    fingerprint = preflight.prepare(run_in_process)

    values = [dimension.values for dimension in preflight.sweep.space.values()]
    assert values == [[1e-8, 1e-6], [[0.9, 0.95]], [0, 1e-3]]
    assert not fingerprint.changes_since(fingerprint.values)
