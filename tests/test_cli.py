"""The commands, as far as they go without a cluster."""

import socket
import subprocess
import sys

import pytest
import torch
import yaml
from click.testing import CliRunner

from raytrain_app.cli import main
from tests.support import datasets


@pytest.fixture
def raytrain(tmp_path, monkeypatch):
    """A function that runs the command beside a robot dataset and its job.yaml. The test fails if that starts Ray."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("a cluster was started"))
    datasets.lerobot(tmp_path / "bot")
    (tmp_path / "job.yaml").write_text("task: {use: policy}\ndata: {sources: [{path: bot}]}\n")
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_help_imports_nothing_heavy():
    help_command = [sys.executable, "-X", "importtime", "-m", "raytrain_app", "--help"]
    result = subprocess.run(help_command, capture_output=True, text=True)
    # Python writes a line for each imported module, with the module's name in its last column.
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert all(command in result.stdout for command in ("demo", "train", "check"))
    assert not imported & {"torch", "ray", "numpy", "pydantic", "pyarrow", "wandb"}


def test_check_prints_a_resolved_job_that_checks_the_same(raytrain, tmp_path):
    first = raytrain("check", "job.yaml", "train.epochs=32")
    assert first.exit_code == 0
    job = yaml.safe_load(first.stdout)
    assert job["train"]["steps"] == 3
    assert job["data"]["sources"][0]["embodiment"] == "bot"
    assert "One step of 128 samples" in first.stderr
    (tmp_path / "resolved.yaml").write_text(first.stdout)
    assert raytrain("check", "resolved.yaml").stdout == first.stdout
    assert [path.name for path in (tmp_path / "runs").iterdir()] == [".cache"]


def test_check_finds_a_model_in_the_current_folder_and_shows_its_error(raytrain, tmp_path):
    source = (
        "import torch\nclass Net(torch.nn.Linear):\n  def forward(self, x, timestep):\n    return super().forward(x)\n"
    )
    (tmp_path / "mine.py").write_text(source)
    datasets.table(tmp_path / "t.parquet")
    overrides = ["task={use: supervised, model: 'mine:Net'}", "data.sources.0.path=t.parquet"]

    def check(in_features, out_features):
        model_args = f"task.model_args={{in_features: {in_features}, out_features: {out_features}}}"
        return raytrain("check", "job.yaml", *overrides, model_args)

    right_model = check(in_features=5, out_features=2)
    assert right_model.exit_code == 0, right_model.stderr
    assert "One step" in right_model.stderr

    wrong_inputs = check(in_features=4, out_features=2)
    assert wrong_inputs.exit_code == 2, wrong_inputs.stderr
    assert 'mine.py", line 4' in wrong_inputs.stderr

    wrong_outputs = check(in_features=5, out_features=1)
    assert wrong_outputs.exit_code == 2, wrong_outputs.stderr
    assert "[128, 1]" in wrong_outputs.stderr


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("override", "file_content", "phrases"),
    [
        ("train.stpes=3", None, ["train.stpes", "Did you mean steps?"]),
        ("train.steps=ten", None, ["train.steps", "integer"]),
        ("data.sources.0.path=bott", None, ["bott does not exist", "Did you mean bot?"]),
        ("data.sources.0.action=[torque]", None, ["no numeric column torque", "observation.state, action"]),
        ("data.sources.0.episodes=[9]", None, ["no episode 9", "0 to 2"]),
        ("data.sources.1.path=bot", None, ["two sources are called bot"]),
        ("task.model=nowhere:Net", None, ["cannot import nowhere", "PYTHONPATH"]),
        ("task.model_args.widht=3", None, ["Did you mean width?"]),
        ("task.use=supervised", None, ["is a LeRobot dataset"]),
        ("run.init_from=bot", None, ["run.init_from", "no exported model"]),
        ("run.storage=job.yaml/x", None, ["job.yaml/x"]),
        ("run.seed=0", b"PAR1 and no more", ["episode_000001.parquet is corrupt", "again"]),
        ("run.seed=0", b"", ["episode_000001.parquet is corrupt"]),
        ("run.seed=0", LFS_POINTER, ["episode_000001.parquet is a Git LFS pointer", "git lfs pull"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_in_one_line_before_any_cluster_starts(
    raytrain, tmp_path, command, override, file_content, phrases
):
    if file_content is not None:
        datasets.episode_file(tmp_path / "bot", 1).write_bytes(file_content)
    result = raytrain(command, "job.yaml", override)
    assert result.exit_code == 2, result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr
    assert not list(tmp_path.glob("runs/policy-*"))


def test_more_gpus_than_there_are(raytrain):
    result = raytrain("train", "job.yaml", "scaling.gpu=yes", f"scaling.workers={torch.cuda.device_count() + 1}")
    assert result.exit_code == 2
    assert "this machine has" in result.stderr
    assert "scaling.gpu=false" in result.stderr


def test_a_cluster_that_does_not_answer(raytrain, monkeypatch):
    with socket.socket() as reserved:
        # The socket holds the port without listening on it, so every connection is refused.
        reserved.bind(("127.0.0.1", 0))
        _, port = reserved.getsockname()
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
        result = raytrain("train", "job.yaml")
    assert result.exit_code == 2
    assert "unset RAY_ADDRESS" in result.stderr


def test_a_missing_job_file(raytrain):
    result = raytrain("train", "nope.yaml")
    assert result.exit_code == 2
    assert "Cannot read the job file nope.yaml" in result.stderr
