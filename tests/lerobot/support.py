"""Three small robots, and jobs that train tiny policies of LeRobot on them."""

import io
import json
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from raytrain_app.commands.export.command import export
from raytrain_app.config.jobfile import read_job
from raytrain_app.telemetry.console import Console
from tests.support import datasets, videos
from tests.support.jobs import run_engine

VLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
STATE = "observation.state"
ENVIRONMENT = "observation.environment_state"
IMAGE_SIZE = 64
LENGTHS = (9, 7, 8, 6)
# `push` has the features of LeRobot's PushT.
ROBOTS = {
    "wide": SimpleNamespace(state=4, environment=2, action=4, cameras=["observation.images.a", "observation.images.b"]),
    "push": SimpleNamespace(state=2, environment=0, action=2, cameras=["observation.image"]),
    "blind": SimpleNamespace(state=3, environment=0, action=3, cameras=[]),
}
TEXTS = {"wide": ["open the top drawer slowly", "stop"], "push": ["push the block"], "blind": ["wave"]}
TINY = {
    "act": {
        "chunk_size": 4,
        "dim_model": 16,
        "n_heads": 2,
        "dim_feedforward": 16,
        "n_encoder_layers": 2,
        "n_vae_encoder_layers": 1,
        "latent_dim": 4,
        "vision_backbone": "resnet_tiny",
        "pretrained_backbone_weights": None,
    },
    "diffusion": {
        "horizon": 4,
        "down_dims": [8, 16],
        "n_groups": 2,
        "diffusion_step_embed_dim": 8,
        "spatial_softmax_num_keypoints": 4,
        "num_inference_steps": 4,
        "crop_shape": [56, 56],
        "vision_backbone": "resnet_tiny",
        "pretrained_backbone_weights": None,
    },
    "smolvla": {"chunk_size": 4, "num_vlm_layers": 2, "resize_imgs_with_padding": [32, 32], "num_steps": 3},
}


def write_robot(root, name, nan_at=None):
    """The last dimension of a wide state is constant. `nan_at` is the episode and the frame of a NaN in the state."""
    robot = ROBOTS[name]
    paths = datasets.joint_paths(len(LENGTHS), max(LENGTHS), joints=6, seed=robot.state) * 40 + 200

    def fill(columns):
        episode = columns["episode_index"][0]
        path = paths[episode, : LENGTHS[episode] + 1]
        states = path[:-1, : robot.state].copy()
        states[:, 3:] = 7
        if nan_at and nan_at[0] == episode:
            states[nan_at[1], 0] = np.nan
        columns |= {STATE: states.tolist(), "action": path[1:, : robot.action].tolist()}
        columns["task_index"] = [episode % len(TEXTS[name])] * len(states)
        return columns | ({ENVIRONMENT: path[:-1, 4:].tolist()} if robot.environment else {})

    datasets.lerobot(root, LENGTHS, "v3.0", robot=name, change=fill)
    datasets.write_parquet(root / "meta/tasks.parquet", {"task_index": range(len(TEXTS[name])), "task": TEXTS[name]})
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(json.dumps(info | {"features": {STATE: {"shape": [robot.state]}}}))
    for camera in robot.cameras:
        videos.filmed(root, LENGTHS, "v3.0", key=camera)
    state = [STATE, ENVIRONMENT] if robot.environment else [STATE]
    return {"path": str(root), "state": state, "cameras": robot.cameras}


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        self.sources = {name: write_robot(folder / name, name) for name in ROBOTS}
        self._runs = {}

    @cached_property
    def vlm(self):
        """Returns the folder of a shrunk SmolVLM2 with random weights."""
        import transformers

        try:
            config = transformers.AutoConfig.from_pretrained(VLM)
        except OSError:
            pytest.skip(f"{VLM} has not been downloaded")
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        config.text_config.update(sizes | {"num_key_value_heads": 1, "head_dim": 16, "dtype": torch.float32})
        config.vision_config.update(sizes | {"image_size": 32, "patch_size": 4})
        torch.manual_seed(0)
        transformers.SmolVLMForConditionalGeneration(config).save_pretrained(self.folder / "vlm")
        transformers.AutoProcessor.from_pretrained(VLM).save_pretrained(self.folder / "vlm")
        return str(self.folder / "vlm")

    def job(self, policy, robots, overrides=None, **policy_args):
        """`policy` is a type, or a pretrained folder. `robots` are names, or whole sources."""
        arguments = TINY.get(policy, {}) | ({"vlm_model_name": self.vlm} if policy == "smolvla" else {})
        task = {"use": "lerobot", "policy": str(policy), "policy_args": arguments | policy_args, "scored_rows": 4}
        job = {
            "run": {"storage": str(self.folder / "runs")},
            "task": task | {"image_size": IMAGE_SIZE},
            "data": {"sources": [self.sources[each] if isinstance(each, str) else each for each in robots]},
            "train": {"steps": 2, "batch_size": 6, "validate_every": 100},
        }
        return read_job(job, {"data.validation": 0.25} | (overrides or {}))

    def run(self, policy, *robots):
        """Returns the folder of a finished run, which no test may change."""
        name = "-".join([policy, *robots])
        if name not in self._runs:
            run_engine(self.job(policy, robots, {"optim.lr": 1e-3, "optim.warmup_steps": 0}), self.folder / name)
            self._runs[name] = self.folder / name
        return self._runs[name]


def run_export(run, out, **options):
    """Returns what the command printed."""
    output = io.StringIO()
    export(str(run), str(out), console=Console(output), **options)
    return " ".join(output.getvalue().split())


def observations(name, count, batch_size=1):
    """Returns some steps, each as the arguments of `predict` and as LeRobot's batch of the same observation."""
    robot = ROBOTS[name]
    rng = np.random.default_rng(0)
    steps = []
    for _ in range(count):
        state = rng.uniform(180, 220, (batch_size, robot.state + robot.environment)).astype(np.float32)
        state[:, 3 : robot.state] = 7.1
        images = {camera: rng.integers(0, 256, (batch_size, 90, 120, 3), np.uint8) for camera in robot.cameras}
        texts = [TEXTS[name][0]] * batch_size
        batch = {STATE: torch.tensor(state[:, : robot.state]), "task": texts}
        if robot.environment:
            batch[ENVIRONMENT] = torch.tensor(state[:, robot.state :])
        batch |= {camera: torch.tensor(frames).permute(0, 3, 1, 2) / 255 for camera, frames in images.items()}
        steps.append(({"state": state, "images": images, "text": texts}, batch))
    return steps


def open_in_lerobot(folder):
    """Returns the policy and a function that gives its next action, by LeRobot's own calls alone."""
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
    preprocessor, postprocessor = make_pre_post_processors(config, folder)
    return policy, lambda batch: postprocessor(policy.select_action(preprocessor(dict(batch)))).numpy()
