"""Trains a pretrained language model for a few steps with `shard: full`, and gives each worker's peak memory.

It runs `raytrain train` and `raytrain export`, and then opens the result in a process that has only transformers. The
peak is the kernel's high-water mark of each worker's resident memory, from its start to its end. That includes the
pages of mapped files, which the workers share, so the sampled peak of its private pages is given too. It needs Linux.
Run it from the repository's root, with any job keys to override:

    python -m benchmarks.pretrained openai-community/gpt2-large scaling.workers=2 optim.name=sgd
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

_POLL_S = 0.25
_KIB_PER_GIB = 2**20
_TEXTS = [f"Worker {number} holds rows {10 * number} to {10 * number + 9} of every weight." for number in range(8)]
_COMPARE = """
import sys, torch, transformers
name, folder, *texts = sys.argv[1:]
ids = transformers.AutoTokenizer.from_pretrained(folder)(texts[0], return_tensors="pt").input_ids
for label, source in (("pretrained", name), ("exported", folder)):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert label == "pretrained" or not any(info.values()), info
    with torch.no_grad():
        print(f"{label}: {model.num_parameters():,} parameters, loss {model(ids, labels=ids).loss:.3f}")
    del model
assert "raytrain_app" not in sys.modules
"""


def write_job(folder: Path, model: str) -> None:
    (folder / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in _TEXTS))
    job = {
        "run": {"name": "run", "storage": "runs"},
        "task": {"use": "causal_lm", "model": model},
        "data": {"sources": [{"path": "texts.jsonl"}], "validation": 0},
        "train": {"steps": 3, "batch_size": 4, "log_every": 1, "ema_decay": None},
        "optim": {"schedule": "constant", "warmup_steps": 0},
        "scaling": {"workers": 2, "shard": "full", "hang_timeout_s": 1800},
        "wandb": {"mode": "disabled"},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))


def run_and_watch(folder: Path, *arguments: str, title: str) -> str:
    """Runs a command of raytrain, and describes the peak of each process whose command line has the title."""
    command = psutil.Popen([sys.executable, "-m", "raytrain_app", *arguments], cwd=folder)
    peaks: dict[int, float] = {}
    private_peaks: dict[int, float] = {}
    while command.poll() is None:
        with suppress(psutil.Error, OSError):
            for process in (command, *command.children(recursive=True)):
                peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                if peak and title in " ".join(process.cmdline()):
                    peaks[process.pid] = int(peak[1]) / _KIB_PER_GIB
                    memory = process.memory_info()
                    private = (memory.rss - memory.shared) / 1024 / _KIB_PER_GIB
                    private_peaks[process.pid] = max(private, private_peaks.get(process.pid, 0))
        time.sleep(_POLL_S)
    if command.returncode:
        sys.exit(f"raytrain {arguments[0]} ended with status {command.returncode}.")
    return ", ".join(f"{peaks[pid]:.2f} GiB ({private:.2f} private)" for pid, private in private_peaks.items())


def main(model: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(folder, model)
        workers = run_and_watch(folder, "train", "job.yaml", *overrides, title="RayTrainWorker")
        print(f"Peak of each worker: {workers}", flush=True)
        merge = ["--merge"] if any(override.startswith("finetune.lora") for override in overrides) else []
        exporter = run_and_watch(folder, "export", "runs/run", "exported", *merge, title="export")
        print(f"Peak of raytrain export: {exporter}", flush=True)
        subprocess.run([sys.executable, "-c", _COMPARE, model, "exported", *_TEXTS], cwd=folder, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
