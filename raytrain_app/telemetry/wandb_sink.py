"""wandb, on a thread of its own, so that a slow or failing service holds nothing up."""

import io
import itertools
import json
import netrc
import os
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from raytrain_app.config.schema import Job
from raytrain_app.telemetry.stats import Row

_MOST_INCIDENTS = 5000


@dataclass(frozen=True)
class WandbRun:
    """Resolved by the driver, whose environment the cluster's other processes lack."""

    mode: str
    project: str
    id: str
    name: str | None
    config: dict[str, Any]
    chosen: dict[str, Any]  # the user's own config, which wins
    artifact: bool
    environment: dict[str, str] = field(repr=False)  # may hold the API key
    group: str | None = None

    @property
    def finish_s(self) -> float:
        """How long the end of a run waits for uploads."""
        return 3600 if self.artifact else 60

    @classmethod
    def of(cls, job: Job, run_id: str, epochs: float) -> "WandbRun":
        environment = wandb_environment()
        mode: str = job.wandb.mode
        if mode == "auto":
            mode = environment.get("WANDB_MODE") or ("online" if _has_key(environment) else "offline")
        config = job.model_dump(mode="json") | {  # flat as well, under the names that widitapp's dashboards use
            "use_diffusion": job.task["use"] == "diffusion",
            "epochs": epochs,
            "log_every": job.train.log_every,
            "loss_fn": job.task.get("loss") or ("mse" if job.task["use"] in ("policy", "diffusion") else None),
            "optimizer": "AdamW" if job.optim.name == "adamw" else "SGD",
            "lr": job.optim.lr,
            "weight_decay": job.optim.weight_decay,
        }
        own = job.wandb
        return cls(
            mode, own.project, run_id, job.run.name, config, own.config, own.log_artifacts, environment, own.group
        )


def wandb_environment() -> dict[str, str]:
    """Without the address of this process's own wandb service."""
    return {key: value for key, value in os.environ.items() if key.startswith("WANDB_") and key != "WANDB_SERVICE"}


def _has_key(environment: Mapping[str, str]) -> bool:
    if environment.get("WANDB_API_KEY"):
        return True
    host = urlparse(environment.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    return False


class WandbSink:
    def __init__(self, run: WandbRun, folder: Path, warn: Callable[[str], None]) -> None:
        self.url: str | None = None
        self._run, self._folder, self._warn = run, folder, warn
        self._model = "model"
        self._calls: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._failed = self._warned = False
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        if run.mode != "disabled":
            self._thread.start()

    def log(self, row: Row) -> None:
        self._later(lambda run: run.log(row))

    def describe(self, facts: Mapping[str, Any]) -> None:
        self._model = facts.get("model", self._model)
        self._later(lambda run: run.config.update({**facts, **self._run.chosen}, allow_val_change=True))

    def show(self, step: int, png: bytes) -> None:
        def log(run: Any) -> None:
            import wandb
            from PIL import Image

            run.log({"global_step": step, "samples": wandb.Image(Image.open(io.BytesIO(png)))})

        self._later(log)

    def tabulate(self, incidents: Iterable[Mapping[str, Any]]) -> None:
        """The first of them, as the table `incidents` in the run's summary."""
        columns = ["step", "rank", "kind", "action", "phase", "detail"]
        first = itertools.islice(incidents, _MOST_INCIDENTS)
        rows = [
            [*(each[key] for key in columns), json.dumps(each["samples"][:20], ensure_ascii=False)] for each in first
        ]

        def log(run: Any) -> None:
            import wandb

            run.summary["incidents"] = wandb.Table(columns=[*columns, "samples"], data=rows)

        if rows:
            self._later(log)

    def keep_model(self, fetch: Callable[[], Path]) -> None:
        """Logs the folder that `fetch` returns as an artifact, if the job asks for one."""
        if self._run.artifact:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", self._model)
            self._later(lambda run: run.log_artifact(str(fetch()), name=f"{name}-best", type="model"))

    def _later(self, call: Callable[[Any], object]) -> None:
        if self._thread.is_alive():
            self._calls.put(call)

    def conclude(self, summary: Mapping[str, Any]) -> None:
        self._failed = summary.get("status") == "failed"
        self._later(lambda run: run.summary.update({k: v for k, v in summary.items() if not isinstance(v, dict)}))

    def close(self) -> None:
        if self._thread.is_alive():
            self._calls.put(None)
            self._thread.join(self._run.finish_s)
        if self._thread.is_alive():
            self._warn("wandb did not finish in time. Upload the rest with `wandb sync` on the run's wandb/.")

    def _serve(self) -> None:
        with self._forgiven():
            run = self._open()
            # Steps are replayed after a restart, and wandb drops rows at or below its own last step.
            run.define_metric("global_step")
            run.define_metric("*", step_metric="global_step")
            while (call := self._calls.get()) is not None:
                with self._forgiven():
                    call(run)
            run.finish(exit_code=int(self._failed))

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warn(f"wandb failed ({error}). Training goes on, and metrics.jsonl has every row.")
            self._warned = True

    def _open(self) -> Any:
        run = self._run
        os.environ.update(run.environment)
        import wandb

        def start(mode: Any) -> Any:
            settings = wandb.Settings(silent=True, console="off", init_timeout=20)
            resume: Any = "allow" if mode == "online" else None
            where = {"project": run.project, "id": run.id, "name": run.name, "group": run.group, "dir": self._folder}
            return wandb.init(**where, config=run.config | run.chosen, mode=mode, resume=resume, settings=settings)  # type: ignore[arg-type]

        if run.mode in ("offline", "dryrun"):
            return start("offline")
        try:
            opened = start(run.mode)
        except Exception as error:
            reason = " ".join(str(error).split())
            self._warn(f"wandb is not available ({reason}). Logging offline: upload it later with `wandb sync`.")
            wandb.teardown()  # the failed start still holds the run's id
            return start("offline")
        self.url = opened.url
        return opened
