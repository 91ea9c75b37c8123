"""The `raytrain` command. Heavy imports stay inside the commands, so that --help is instant."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import click

from raytrain_app.errors import Interrupted, JobError, RunFailed
from raytrain_app.utils import imports

_job = click.argument("job", metavar="JOB.yaml")
_overrides = click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="raytrain-app")
def main() -> None:
    """Train robot policies and other models on Ray, through bad samples and lost workers.

    KEY=VALUE overrides a dotted job key, as in optim.lr=3e-4 or data.sources.0.weight=2.
    """


@main.command()
@_overrides
def demo(overrides: tuple[str, ...]) -> None:
    """Train three simulated arms. Needs no file, download or GPU."""
    from raytrain_app.demo import JOB_FILE

    _train(str(JOB_FILE), overrides)


@main.command()
@_job
@_overrides
def train(job: str, overrides: tuple[str, ...]) -> None:
    """Train a job, or resume it, on the current Ray cluster or a local one."""
    _train(job, overrides)


@main.command()
@_job
@_overrides
def check(job: str, overrides: tuple[str, ...]) -> None:
    """Check a job and its data, run one step, and print the resolved job."""
    with _exit_status():
        from raytrain_app.config.jobfile import dump_job, parse_overrides, read_job

        parsed = read_job(job, parse_overrides(overrides))
        from raytrain_app.commands.check import check
        from raytrain_app.config.references import is_reference
        from raytrain_app.demo import PREFIX
        from raytrain_app.telemetry.console import Console

        with ExitStack() as stack:
            if any(is_reference(source.path) and not source.path.startswith(PREFIX) for source in parsed.data.sources):
                from raytrain_app.runtime.cluster.connection import loopback_only

                stack.enter_context(loopback_only())  # the user's code may make a Ray dataset, and so start Ray
            resolved = check(parsed, Console(sys.stderr))
        click.echo(dump_job(resolved), nl=False)


@main.command()
@click.argument("dataset")
def inspect(dataset: str) -> None:
    """Describe a dataset and its faults, and print a source entry to paste."""
    with _exit_status():
        from raytrain_app.inspection import inspect
        from raytrain_app.telemetry.console import Console

        inspect(dataset, Console(sys.stdout))


@main.command("eval")
@click.argument("run", metavar="RUN_DIR")
@_overrides
@click.option("--weights", type=click.Choice(["ema", "model"]), help="The default is the EMA, if there is one.")
def evaluate(run: str, overrides: tuple[str, ...], weights: Literal["ema", "model"] | None) -> None:
    """Score a run's best/, else final/, for each embodiment. Overrides can name other data."""
    with _exit_status():
        from raytrain_app.commands.evaluation import evaluate
        from raytrain_app.commands.reporting import report
        from raytrain_app.config.jobfile import parse_overrides
        from raytrain_app.telemetry.console import Console

        if folder := evaluate(run, parse_overrides(overrides), weights, Console(sys.stdout)):
            click.echo(f"Report: {report(str(folder))}")


@main.command()
@click.argument("run", metavar="RUN_DIR")
def report(run: str) -> None:
    """Write a run's report.html, also while it is running."""
    with _exit_status():
        from raytrain_app.commands.reporting import report

        click.echo(report(run))


@main.command()
@click.argument("file", metavar="SWEEP.yaml")
@_overrides
def sweep(file: str, overrides: tuple[str, ...]) -> None:
    """Tune a job with Ray Tune, or resume doing so. The overrides apply to the job."""
    with _exit_status():
        from raytrain_app.config.jobfile import parse_overrides
        from raytrain_app.sweeps.file import read_sweep

        parsed, job = read_sweep(file, parse_overrides(overrides))
        with imports.paused_gc():
            from raytrain_app.runtime.tune.sweep import run_sweep

        run_sweep(parsed, job)


def _train(job: str, overrides: tuple[str, ...]) -> None:
    with _exit_status():
        from raytrain_app.config.jobfile import parse_overrides, read_job

        parsed = read_job(job, parse_overrides(overrides))
        with imports.paused_gc():
            from raytrain_app.runtime.driver.launch import launch

        launch(parsed)


@contextmanager
def _exit_status() -> Iterator[None]:
    try:
        yield
    except (JobError, RunFailed) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.status)
    except KeyboardInterrupt:
        sys.exit(Interrupted.status)
