"""Job files mean what their writer meant, and wrong ones say what is wrong."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app import demo
from raytrain_app.config import yamltext
from raytrain_app.config.jobfile import dump_job, parse_overrides, read_job
from raytrain_app.config.schema import replace_keys
from raytrain_app.errors import JobError
from raytrain_app.sweeps.file import read_sweep
from raytrain_app.tasks import find_task

JOBS = Path(__file__).parents[2] / "jobs"
BASE = "task:\n  use: policy\ndata:\n  sources:\n    - path: a\n"


@pytest.fixture
def read(tmp_path):
    def read(text="", *overrides):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else (BASE + text).encode())
        job = read_job(tmp_path / "job.yaml", parse_overrides(overrides))
        return replace_keys(job, {"task": find_task(job.task)[1].model_dump()})

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_files(read, encoding):
    text = BASE + "run:\n  name: café\n"
    assert read(text.replace("\n", "\r\n").encode(encoding)) == read(text.encode())


def test_scalars_take_the_type_that_the_key_wants(read):
    job = read(
        "      embodiment: no\n      name: 007\n      state: joints\n"
        "run: {name: 1e3, seed: 010}\noptim: {lr: 3e-4, clip_norm: no}\nscaling: {gpu: no}\nguard:\n"
        "train: {steps: 1e3, batch_size: 1_024, precision: no, ema_decay: None}\nwandb: {mode: off}\n",
        "task.model_args={bias: no, eps: 1e-6, word: 'no', sizes: [1, 2]}",
    )
    source = job.data.sources[0]
    assert (source.embodiment, source.name, source.state, job.run.name) == ("no", "007", ["joints"], "1e3")
    assert (job.run.seed, job.optim.lr, job.optim.clip_norm, job.scaling.gpu) == (10, 3e-4, None, False)
    assert (job.train.steps, job.train.batch_size, job.train.ema_decay) == (1000, 1024, None)
    assert (job.train.precision, job.wandb.mode) == ("fp32", "disabled")
    assert job.task["model_args"] == {"bias": False, "eps": 1e-6, "word": "no", "sizes": [1, 2]}


def test_off_never_turns_something_on(read):
    job = read("      weight: off\noptim: {warmup_steps: none}\nscaling: {max_failures: no}\n", "data.validation=no")
    assert (job.data.sources[0].weight, job.optim.warmup_steps, job.scaling.max_failures, job.data.validation) == (
        0,
    ) * 4
    with pytest.raises(JobError, match="validate_every"):
        read("train: {validate_every: off}")


def test_overrides(read):
    overrides = ["data.sources.0.weight=2", "data.sources.1.path=b=c", "scaling.workers=[1, 4]", "train.epochs=2"]
    job = read("train: {steps: 5}", *overrides, "guard.faults.0={kind: oom, step: 3}")
    assert [(each.path, each.weight) for each in job.data.sources] == [("a", 2), ("b=c", None)]
    assert (job.scaling.workers, job.train.steps, job.train.epochs, job.guard.faults[0].step) == ([1, 4], None, 2, 3)


def test_an_override_changes_one_use_of_an_alias(read):
    text = b"task: {use: policy}\ndata:\n  sources:\n  - &a {path: a, weight: 1}\n  - *a\n  - {<<: *a, path: c}\n"
    sources = read(text, "data.sources.0.weight=3").data.sources
    assert [(each.path, each.weight) for each in sources] == [("a", 3), ("a", 1), ("c", 1)]


def test_a_dict_is_left_as_it_was():
    given = {"task": {"use": "policy"}, "data": {"sources": [{"path": Path("a")}]}}
    assert read_job(given, {"data.sources.0.weight": 2}).data.sources[0].weight == 2
    assert given["data"]["sources"] == [{"path": Path("a")}]


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("trian: {}", None, "trian: unknown key. Did you mean train?"),
        ("", "optim.lrr=1", "optim.lrr: unknown key. Did you mean lr?"),
        ("", "train.lr=1", "Did you mean lr, under optim?"),
        ("", "task.horizn=1", "task.horizn: unknown key. Did you mean horizon?"),
        ("", "data.sources.0.wieght=1", "data.sources.0.wieght: unknown key. Did you mean weight?"),
        ("", "task.use=polcy", "Did you mean policy?"),
        ("", "train.steps=many", "train.steps: should be a valid integer, not 'many'."),
        ("", "train.steps=yes", "train.steps: should be a valid integer, not 'yes'."),
        ("", "train.log_every=0", "greater than or equal to 1"),
        ("", "optim.lr=nan", "finite"),
        ("", "scaling.workers=[3, 1]", "[min, max]"),
        ("", "train=5", "train: should be a mapping"),
        ("", "run.name=../x", "run.name: it names a folder"),
        ("", "data.sources.7.weight=1", "is a list of 1"),
        ("", "steps", "Write KEY=VALUE"),
        ("train: {steps: 1, epochs: 1}", None, "both set"),
        ("task: {}", None, "line 6: task is given twice"),
        ("train:\n\tsteps: 1", None, "line 7: not valid YAML"),
        ("x: " + "[" * 5000, None, "nests"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)), None, "values"),
        (b"\xff\x00\x01", None, "not text"),
        (b"", None, "not a job"),
        (b"task: {use: policy}", None, "data: this key is required"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_wrong_jobs(read, text, override, message):
    with pytest.raises(JobError) as caught:
        read(text, *filter(None, [override]))
    assert message in str(caught.value) and len(str(caught.value)) < 300


@given(st.text(min_size=1) | st.sampled_from(["no", "1e3", "null", "~", "010", "1:30", "None"]), st.floats(1e-12, 1e20))
def test_a_dumped_job_reads_back_the_same(text, number):
    task = {"use": "policy", "model_args": {"text": text, "number": number}}
    job = read_job({"task": task, "data": {"sources": [{"path": text}]}, "optim": {"lr": number}})
    again = read_job(yamltext.parse(dump_job(job), "job"))
    again = replace_keys(again, {"task": find_task(again.task)[1].model_dump(include=set(task))})
    assert json.dumps(again.model_dump()) == json.dumps(job.model_dump())


@pytest.mark.parametrize("path", sorted(JOBS.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_jobs_parse(path, monkeypatch):
    monkeypatch.chdir(JOBS.parent)
    job = read_sweep(str(path), {})[1] if "sweep" in path.name else path
    assert find_task(read_job(job).task)


def test_the_shipped_demo_is_the_built_in_one():
    assert (JOBS / "demo.yaml").read_text() == demo.JOB_FILE.read_text()
