"""The peak memory of a worker that trains LoRA adapters, beside a plain peft loop's, and the size of the run's folder.

It runs jobs/chat_lora.yaml on a CPU under Linux, from the repository's root.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

JOB_FILE = "jobs/chat_lora.yaml"
_POLL_S = 0.1
# These replace the job's choices with peft's default adapters, and with raytrain's default EMA and checkpoints.
_DEFAULTS = {"finetune": {"lora": {}}, "train.ema_decay": 0.9999, "checkpoint.keep": 3}


def peak_gib(pid: int | str = "self") -> float:
    """Returns the most memory that a process has had resident, as the kernel recorded it."""
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) / 2**20


def plain_loop(name: str, lora: dict[str, Any], batches: list[dict[str, Any]], *, is_bf16: bool) -> float:
    """Trains in a process that imports nothing of raytrain, and returns its peak. It neither validates nor saves."""
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if is_bf16 else torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(**lora)).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    for batch in batches:
        input_ids = torch.from_numpy(batch["input_ids"])
        targets = torch.from_numpy(batch["shift_labels"])
        with torch.autocast("cpu", enabled=is_bf16):
            loss = model(input_ids, labels=targets, shift_labels=targets, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return peak_gib()


def watch_workers(peaks: dict[int, float], is_done: threading.Event) -> None:
    """Records the peak of each worker below this process. Unlike the run's metrics, that covers the last export."""
    while not is_done.wait(_POLL_S):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError, ValueError):
                if "RayTrainWorker" in " ".join(process.cmdline()):
                    peaks[process.pid] = peak_gib(process.pid)


def main() -> None:
    import raytrain_app
    from raytrain_app.config.jobfile import read_job
    from raytrain_app.data.plan import DataShard
    from raytrain_app.job.resolver import resolve

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--defaults", action="store_true", help="use the default adapters, EMA and checkpoint.keep")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as storage:
        overrides = {
            "run.storage": storage,
            "train.steps": arguments.steps,
            "train.precision": arguments.precision,
            "checkpoint.every": 2,
            "scaling.gpu": False,
            "scaling.cpu_workers": arguments.workers,
        }
        job = read_job(JOB_FILE, overrides | (_DEFAULTS if arguments.defaults else {}))
        shard = DataShard(0, arguments.workers)
        batches = [dict(batch.inputs) for batch in resolve(job).training_batches(shard, 0)]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            is_bf16 = arguments.precision == "bf16"
            plain_peak = pool.submit(
                plain_loop, job.task["model"], job.finetune.lora, batches, is_bf16=is_bf16
            ).result()

        peaks: dict[int, float] = {}
        is_done = threading.Event()
        threading.Thread(target=watch_workers, args=(peaks, is_done), daemon=True).start()
        folder = Path(raytrain_app.train(job.model_dump()).path)
        is_done.set()
        folder_bytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    worker_peak = max(peaks.values())
    print(f"plain peft loop  {plain_peak:.2f} GiB")
    print(f"raytrain worker  {worker_peak:.2f} GiB ({worker_peak - plain_peak:+.2f})")
    print(f"run folder       {folder_bytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
