"""Bad input ends in a message and not in a traceback, and no message repeats a secret."""

import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import raytrain_app
from raytrain_app.cli import main
from raytrain_app.config.jobfile import read_job
from raytrain_app.job.resolver import resolve
from raytrain_app.redaction import redact, secret_keys
from raytrain_app.telemetry.wandb_sink import WandbRun
from raytrain_app.utils.storage import Location
from tests.released.release import FIXTURES
from tests.released.support import train_without_ray
from tests.support import datasets

SECRET = "wJalrXUtnFEMI"
SECRET_URIS = [
    f"s3://AKIA:{SECRET}@bucket/runs",
    f"s3://AKIA:K7/{SECRET}+bPx@bucket/runs",
    f"s3://AKIA:12/{SECRET}@bucket/runs",
    f"s3://AKIA:a?b@c {SECRET}@bucket/runs",
    f"s3:/AKIA:{SECRET}@bucket/runs",
    f"file://me:{SECRET}@host/runs",
    f"https://{SECRET}@localhost/runs",
    f"s3://bucket/runs?region=x&secret_key={SECRET}",
    f"https://localhost/t.parquet?X-Amz-Expires=9&X-Amz-Signature={SECRET}",
    f"abfs://container/runs?sv=1&sig={SECRET}",
    f"s3://bucket/runs?endpoint_override=me%3A{SECRET}%40localhost",
]


@pytest.fixture
def raytrain(tmp_path, monkeypatch):
    """A function that runs the command beside a table and its job.yaml. The test fails if that starts Ray."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("a cluster was started"))
    datasets.table(tmp_path / "t.parquet")
    (tmp_path / "job.yaml").write_text("task: {use: supervised}\ndata: {sources: [{path: t.parquet}]}\n")
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("uri", SECRET_URIS)
def test_an_address_with_a_secret_is_refused_without_repeating_it(raytrain, tmp_path, uri):
    commands = [(name, uri) for name in ("check", "inspect", "eval", "report", "sweep")]
    for key in ("run.storage", "run.init_from", "data.cache", "data.sources.0.path"):
        commands.append(("train", "job.yaml", f"{key}={uri}"))
    for command in commands:
        result = raytrain(*command)
        assert result.exit_code == 2, command
        assert SECRET not in result.output, command
    with pytest.raises(raytrain_app.JobError) as raised:
        raytrain_app.load(uri)
    assert SECRET not in str(raised.value)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.yaml", "t.parquet"]


@pytest.mark.parametrize("argument", ["{}", "run.stroage={}", "train.steps={}", "data.sources={}", "data={}"])
def test_a_misplaced_address_is_not_repeated(raytrain, argument):
    # The message cuts a long value short, which would cut off the @ that marks the secret.
    uri = f"s3://AKIA:{SECRET}{'x' * 60}@bucket/runs?region=x"
    result = raytrain("check", "job.yaml", argument.format(uri))
    assert result.exit_code == 2
    assert SECRET not in result.output


def test_a_secret_of_the_job_or_the_environment_is_masked_in_an_error_that_quotes_it(raytrain, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    (tmp_path / "leaky.py").write_text(
        "import os\ndef rows(api_key):\n    raise ValueError(api_key + ' and ' + os.environ['AWS_SECRET_ACCESS_KEY'])"
    )
    result = raytrain("check", "job.yaml", "data.sources.0={path: 'leaky:rows', args: {api_key: sk-0123456789}}")
    assert result.exit_code == 2
    assert "ValueError: *** and ***" in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/runs?endpoint_override=127.0.0.1:9000&scheme=http&region=us-east-1",
        "s3://bucket/me@example.org/run:1@2",
        "hdfs://namenode:9000/me@example.org",
        "/data/a:b@c",
    ],
)
def test_an_address_without_a_secret_is_left_alone(text):
    assert redact(text) == text
    assert str(Location.of(text)) == text


def test_a_stock_password_in_the_environment_leaves_messages_whole(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    assert redact("/data/postgres_export does not exist") == "/data/postgres_export does not exist"


def test_only_credentials_count_as_a_jobs_secrets():
    arguments = {"token": "hf_abcdefghij", "pad_token": "endoftext", "image_key": "observation.top", "width": 12345678}
    job = {
        "task": {"token": "value", "model_args": arguments},
        "data": {"sources": [{"args": {"url": f"postgres://me:{SECRET}@localhost/db"}}]},
    }
    assert secret_keys(job) == ["task.model_args.token", "data.sources.0.args.url"]


def test_a_uri_that_went_through_pathlib_does_not_become_a_local_folder():
    with pytest.raises(raytrain_app.JobError, match="Write s3://"):
        Location.of(Path("s3://bucket/runs"))


@pytest.mark.parametrize("path", ["a\0b", "caf\udce9", "a" * 5000, "nothing://x/y"], ids=lambda path: ascii(path[:8]))
@pytest.mark.parametrize("command", ["check", "inspect", "eval", "report"])
def test_an_impossible_path_is_refused(raytrain, command, path):
    assert raytrain(command, path).exit_code == 2


USER_CODE = {
    "script": ("import sys\nsys.exit(0)\n", "task.model=script:Net", "__main__"),
    "broken_task": (
        "from raytrain_app.tasks.supervised import SupervisedTask\n"
        "class Mine(SupervisedTask):\n"
        "    @classmethod\n"
        "    def layout(cls, settings):\n"
        "        return {}['columns']\n",
        "task.use=broken_task:Mine",
        "line 5, in layout",
    ),
    "exiting_rows": ("def rows():\n    raise SystemExit(0)\n", "data.sources.0.path=exiting_rows:rows", "line 2"),
    "huge_rows": (
        "import numpy\nfrom raytrain_app.tasks.supervised import SupervisedTask as Mine\nnumpy.empty(1 << 60, 'u1')\n",
        "task.use=huge_rows:Mine",
        "MemoryError",
    ),
}


@pytest.mark.parametrize("module", USER_CODE)
def test_an_error_in_the_users_code_is_named(raytrain, tmp_path, module):
    source, override, phrase = USER_CODE[module]
    (tmp_path / f"{module}.py").write_text(source)
    result = raytrain("check", "job.yaml", override)
    assert result.exit_code == 2
    assert phrase in result.stderr


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00\x81", b"[1]\n", b'{"format_version": 1}\n'])
@pytest.mark.parametrize(
    ("name", "command"), [("run.json", "train"), ("summary.json", "train"), ("best/meta.json", "eval")]
)
def test_a_damaged_run_folder_is_named(raytrain, tmp_path, name, command, content):
    run = tmp_path / "runs/old"
    (run / "best").mkdir(parents=True)
    for file in ("run.json", "summary.json", "config.yaml", "best/meta.json"):
        (run / file).write_bytes((FIXTURES / "finished/supervised" / file).read_bytes())
    (run / name).write_bytes(content)
    result = raytrain("train", "job.yaml", "run.name=old") if command == "train" else raytrain(command, str(run))
    assert result.exit_code == 2
    assert f"{name} is damaged" in result.stderr


def test_a_local_ray_that_does_not_start(raytrain, monkeypatch):
    def time_out(*args, **kwargs):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.init", time_out)
    result = raytrain("train", "job.yaml")
    assert result.exit_code == 1
    assert "Cannot start a local Ray: The current node timed out" in result.stderr


@pytest.mark.slow
def test_a_secret_in_the_job_is_named_and_shown_nowhere(raytrain, tmp_path):
    (tmp_path / "gated.py").write_text("import torch\ndef build(token):\n    return token and torch.nn.Linear(5, 2)\n")
    overrides = {"task.model": "gated:build", "task.model_args.token": SECRET}
    result = raytrain("check", "job.yaml", *(f"{key}={value}" for key, value in overrides.items()))
    assert result.exit_code == 0, result.stderr
    assert "warning: task.model_args.token looks like a secret" in result.stderr
    assert SECRET not in result.output

    job = read_job("job.yaml", overrides | {"run.name": "gated", "train.steps": 2})
    assert SECRET not in str(WandbRun.from_job(resolve(job).stored_config, run_id="id", epochs=1).config)
    run = train_without_ray(job.model_dump(mode="json"), {})
    assert raytrain("report", str(run)).exit_code == 0
    report = (run / "report.html").read_text()
    assert "token: ***" in report
    assert SECRET not in report


@pytest.mark.parametrize("name", ["summary.json", "metrics.jsonl", "incidents.jsonl", "eval.json"])
def test_a_report_on_damaged_files_is_refused(raytrain, tmp_path, name):
    shutil.copytree(FIXTURES / "finished/supervised", tmp_path / "run")
    (tmp_path / "run" / name).write_text("[1]\n")
    result = raytrain("report", "run")
    assert result.exit_code == 2
    assert "is damaged" in result.stderr
