"""Photographs through the cache: its size, the speed of reading it, and what augmentation does for a classifier.

The photographs are those that scikit-image ships. Each is a class, and the classifier must say which one a patch was
cut from. It trains on patches from two opposite quarters of each, and is scored on patches from the other two.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import skimage.data
import torch
from PIL import Image, ImageEnhance
from torch import nn

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import resolve
from raytrain_app.utils.storage import Location

AUGMENT = {"crop": 0.8, "flip": True, "colour": 0.2}
COLOUR_PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
)
GREY_PHOTOGRAPHS = ("brick.png", "camera.png", "coins.png", "grass.png", "gravel.png", "moon.png")
_JPEG_QUALITY = 90
_SIDE = 224
_BATCH_SIZE = 32


def open_photographs(names: Iterable[str]) -> list[Image.Image]:
    return [Image.open(Path(skimage.data.data_dir, name)) for name in names]


def write_jpegs(folder: Path, count: int, seed: int = 0) -> list[Path]:
    """Writes `count` colour JPEGs of mixed sizes around ImageNet's 500 x 375, with a subfolder for each class."""
    rng = np.random.default_rng(seed)
    photographs = [photograph.convert("RGB") for photograph in open_photographs(COLOUR_PHOTOGRAPHS)]
    files = []
    for number in range(count):
        label = number % len(photographs)
        size = rng.permutation([500, rng.integers(333, 420)])
        extent = size * rng.uniform(0.6, 1) * min(photographs[label].size / size)
        corner = rng.uniform(0, photographs[label].size - extent)
        picture = photographs[label].resize(size.tolist(), box=(*corner, *(corner + extent)))
        files.append(folder / Path(COLOUR_PHOTOGRAPHS[label]).stem / f"{number:06}.jpg")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        picture.save(files[-1], quality=_JPEG_QUALITY)
    return files


def write_patches(folder: Path, count: int, is_held_out: bool, seed: int) -> None:
    """Writes `count` patches of each photograph, of mixed sizes and modes."""
    rng = np.random.default_rng([seed, is_held_out])
    names = COLOUR_PHOTOGRAPHS + GREY_PHOTOGRAPHS
    for name, photograph in zip(names, open_photographs(names), strict=True):
        quarter = np.array(photograph.size) // 2
        (folder / Path(name).stem).mkdir(parents=True)
        for number in range(count):
            column = number % 2
            row = (column + is_held_out) % 2
            extent = (rng.uniform(0.4, 0.6, 2) * quarter.min()).astype(int)
            corner = quarter * (column, row) + rng.integers(quarter - extent)
            patch = photograph.crop((*corner, *(corner + extent)))
            patch.save(folder / Path(name).stem / f"{number}.jpg", quality=_JPEG_QUALITY)


class PillowPhotographs(torch.utils.data.Dataset):
    """The work of `AUGMENT` at 224 pixels, as a user would write it for a DataLoader."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.classes = sorted({file.parent.name for file in files})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        draws = torch.rand(7).tolist()
        image = Image.open(self.files[index]).convert("RGB")
        side = min(image.size) * (1 - (1 - AUGMENT["crop"]) * draws[0])
        left = (image.width - side) * draws[1]
        top = (image.height - side) * draws[2]
        image = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))
        if draws[3] < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
        for enhancer, draw in zip(enhancers, draws[4:], strict=True):
            image = enhancer(image).enhance(1 + AUGMENT["colour"] * (2 * draw - 1))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return pixels.float().div_(127.5).sub_(1), self.classes.index(self.files[index].parent.name)


def classifier(num_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, num_classes))


def resolve_job(storage: Path, sources: list[dict[str, Any]], overrides: dict[str, Any]) -> ResolvedJob:
    job = {
        "run": {"storage": str(storage)},
        "task": {"use": "supervised", "loss": "cross_entropy", "model": "benchmarks.photographs:classifier"},
        "data": {"sources": sources, "validation": 0},
        "train": {"batch_size": _BATCH_SIZE},
    }
    return resolve(read_job(job, overrides))


def samples_per_cpu_second(make_batches: Callable[[], Iterable[Any]]) -> float:
    """Returns the best of three passes."""
    rates = []
    for _ in range(3):
        start = time.process_time()
        batch_count = sum(1 for _ in make_batches())
        rates.append(batch_count * _BATCH_SIZE / (time.process_time() - start))
    return max(rates)


def reading_rate(job: ResolvedJob) -> float:
    return samples_per_cpu_second(lambda: job.training_batches(DataShard(), steps_taken=0))


def measure_cache(folder: Path, batch_count: int) -> None:
    files = write_jpegs(folder / "jpegs", batch_count * _BATCH_SIZE)
    overrides = {"data.image_size": _SIDE, "data.augment": AUGMENT, "train.steps": batch_count}
    start = time.process_time()
    job = resolve_job(folder / "runs", [{"path": str(folder / "jpegs")}], overrides)
    prepared_per_second = len(files) / (time.process_time() - start)
    encoded_bytes = sum(file.stat().st_size for file in files)
    cache_bytes = sum(file.stat().st_size for file in (folder / "runs/.cache").rglob("*") if file.is_file())
    ratio = cache_bytes / encoded_bytes
    print(f"{len(files)} JPEGs take {encoded_bytes / 1e6:.1f} MB, and the cache takes {ratio:.3f} times that.")
    print(f"Each second of CPU time prepares {prepared_per_second:.0f} of them, and reads this many samples:")
    print(f"  {reading_rate(job):5.0f} augmented photographs")
    loader = torch.utils.data.DataLoader(PillowPhotographs(files), batch_size=_BATCH_SIZE, shuffle=True)
    print(f"  {samples_per_cpu_second(lambda: loader):5.0f} augmented photographs, by Pillow in a DataLoader")
    measure_cameras(folder, files, batch_count)


def write_robot(folder: Path, files: list[Path]) -> list[str]:
    """Writes a LeRobot folder with one episode, whose three cameras show the files. Returns the cameras' names."""
    cameras = [f"observation.images.{name}" for name in ("top", "left", "right")]
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=(len(files), 6)).tolist() for name in ("observation.state", "action")}
    columns |= {"episode_index": [0] * len(files), "frame_index": list(range(len(files)))}
    for shift, camera in enumerate(cameras):
        columns[camera] = [file.read_bytes() for file in files[shift:] + files[:shift]]
    for name in ("data", "meta"):
        (folder / name).mkdir(parents=True)
    pq.write_table(pa.table(columns), folder / "data/episode_000000.parquet")
    features = {camera: {"dtype": "image"} for camera in cameras}
    info = {"codebase_version": "v2.1", "data_path": "data/episode_{episode_index:06d}.parquet", "features": features}
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": len(files)}))
    return cameras


def measure_cameras(folder: Path, files: list[Path], batch_count: int) -> None:
    cameras = write_robot(folder / "robot", files[:_BATCH_SIZE])
    sources = [{"path": str(folder / "robot"), "cameras": cameras}]
    for label, augment in (("", {}), (", cropped", {"crop": 0.8}), (", augmented", AUGMENT)):
        overrides = {
            "task": {"use": "policy", "image_size": _SIDE},
            "data.augment": augment,
            "train.steps": batch_count,
        }
        print(f"  {reading_rate(resolve_job(folder / 'runs', sources, overrides)):5.0f} with three cameras{label}")


def held_out_error(folder: Path, augment: dict[str, Any], seed: int, steps: int) -> float:
    """Trains in this process, and returns the percentage of held-out patches that the last weights get wrong."""
    sources = [{"path": str(folder / "train")}, {"path": str(folder / "held_out"), "split": "validation"}]
    overrides = {
        "data.image_size": 32,
        "data.augment": augment,
        "run.seed": seed,
        "train.steps": steps,
        "optim.lr": 2e-3,
    }
    job = resolve_job(folder / "runs", sources, overrides)
    with tempfile.TemporaryDirectory() as run_folder:
        io = TrainerIO(
            batches=lambda steps_taken: job.training_batches(DataShard(), steps_taken),
            validation=None,
            folder=Location.of(run_folder),
        )
        trainer = Trainer(job.build_task(), job.config, torch.device("cpu"), io)
        trainer.run()
    model = trainer.state.model.eval()
    is_wrong = []
    for batch in job.validation_batches(DataShard()):
        with torch.no_grad():
            predicted = model(torch.tensor(batch.inputs["x"])).argmax(dim=1).numpy()
        is_wrong += (predicted != batch.inputs["target"]).tolist()
    return 100 * statistics.mean(is_wrong)


def measure_errors(folder: Path, seed_count: int, steps: int) -> None:
    """Each seed has its own patches and its own first weights, which its two runs share."""
    errors: dict[str, list[float]] = {"without augmentation": [], "with augmentation": []}
    for seed in range(seed_count):
        write_patches(folder / str(seed) / "train", count=16, is_held_out=False, seed=seed)
        write_patches(folder / str(seed) / "held_out", count=50, is_held_out=True, seed=seed)
        for label, augment in zip(errors, ({}, AUGMENT), strict=True):
            errors[label].append(held_out_error(folder / str(seed), augment, seed, steps))
    for label, values in errors.items():
        by_seed = ", ".join(f"{value:.1f}" for value in values)
        print(f"Held-out error {label}: {statistics.mean(values):.1f}% (by seed: {by_seed})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=16, help="for the cache and the speeds; 0 skips them")
    parser.add_argument("--seeds", type=int, default=4, help="for the classifier; 0 skips it")
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.batches:
            measure_cache(Path(folder), arguments.batches)
        if arguments.seeds:
            measure_errors(Path(folder), arguments.seeds, arguments.steps)


if __name__ == "__main__":
    main()
