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
# Each line repeats the one before it twice, so 26 lines expand to millions of values.
DOUBLING_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.fixture
def read(tmp_path):
    """A function that reads a job file and validates its task. Text is appended to BASE, and bytes replace it."""

    def read(text="", *overrides):
        content = text if isinstance(text, bytes) else (BASE + text).encode()
        (tmp_path / "job.yaml").write_bytes(content)
        job = read_job(tmp_path / "job.yaml", parse_overrides(overrides))
        _, settings = find_task(job.task)
        return replace_keys(job, {"task": settings.model_dump()})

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
    assert source.embodiment == "no"
    assert source.name == "007"
    assert source.state == ["joints"]
    assert job.run.name == "1e3"
    assert job.run.seed == 10
    assert job.optim.lr == 3e-4
    assert job.optim.clip_norm is None
    assert job.scaling.gpu is False
    assert job.train.steps == 1000
    assert job.train.batch_size == 1024
    assert job.train.ema_decay is None
    assert job.train.precision == "fp32"
    assert job.wandb.mode == "disabled"
    assert job.task["model_args"] == {"bias": False, "eps": 1e-6, "word": "no", "sizes": [1, 2]}


def test_off_never_turns_something_on(read):
    job = read("      weight: off\noptim: {warmup_steps: none}\nscaling: {max_failures: no}\n", "data.validation=no")
    assert job.data.sources[0].weight == 0
    assert job.optim.warmup_steps == 0
    assert job.scaling.max_failures == 0
    assert job.data.validation == 0
    with pytest.raises(JobError, match="validate_every"):
        read("train: {validate_every: off}")


def test_overrides(read):
    overrides = ["data.sources.0.weight=2", "data.sources.1.path=b=c", "scaling.workers=[1, 4]", "train.epochs=2"]
    job = read("train: {steps: 5}", *overrides, "guard.faults.0={kind: oom, step: 3}")
    assert [(source.path, source.weight) for source in job.data.sources] == [("a", 2), ("b=c", None)]
    assert job.scaling.workers == [1, 4]
    assert job.train.steps is None
    assert job.train.epochs == 2
    assert job.guard.faults[0].step == 3


def test_an_override_changes_one_use_of_an_alias(read):
    text = b"task: {use: policy}\ndata:\n  sources:\n  - &a {path: a, weight: 1}\n  - *a\n  - {<<: *a, path: c}\n"
    sources = read(text, "data.sources.0.weight=3").data.sources
    assert [(source.path, source.weight) for source in sources] == [("a", 3), ("a", 1), ("c", 1)]


def test_a_dict_is_left_as_it_was():
    job_dict = {"task": {"use": "policy"}, "data": {"sources": [{"path": Path("a")}]}}
    assert read_job(job_dict, {"data.sources.0.weight": 2}).data.sources[0].weight == 2
    assert job_dict["data"]["sources"] == [{"path": Path("a")}]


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
        (DOUBLING_ALIASES, None, "values"),
        (b"\xff\x00\x01", None, "not text"),
        (b"", None, "not a job"),
        (b"task: {use: policy}", None, "data: this key is required"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_wrong_jobs(read, text, override, message):
    overrides = [override] if override else []
    with pytest.raises(JobError) as caught:
        read(text, *overrides)
    assert message in str(caught.value)
    assert len(str(caught.value)) < 300


@given(st.text(min_size=1) | st.sampled_from(["no", "1e3", "null", "~", "010", "1:30", "None"]), st.floats(1e-12, 1e20))
def test_a_dumped_job_reads_back_the_same(text, number):
    task = {"use": "policy", "model_args": {"text": text, "number": number}}
    job = read_job({"task": task, "data": {"sources": [{"path": text}]}, "optim": {"lr": number}})
    reread = read_job(yamltext.parse(dump_job(job), origin="job"))
    _, settings = find_task(reread.task)
    reread = replace_keys(reread, {"task": settings.model_dump(include=set(task))})
    assert json.dumps(reread.model_dump()) == json.dumps(job.model_dump())


@pytest.mark.parametrize("path", sorted(JOBS.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_jobs_parse(path, monkeypatch):
    monkeypatch.chdir(JOBS.parent)
    job = read_sweep(str(path), overrides={}).job if "sweep" in path.name else path
    assert find_task(read_job(job).task)


def test_the_shipped_demo_is_the_built_in_one():
    assert (JOBS / "demo.yaml").read_text() == demo.JOB_FILE.read_text()
