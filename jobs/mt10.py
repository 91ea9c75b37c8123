"""Records Meta-World's scripted experts as a LeRobot folder, and makes the environments in which mt10.yaml is scored.

pip install -e '.[metaworld]'
python jobs/mt10.py data/mt10
MUJOCO_GL=egl python jobs/mt10.py data/reach-camera --tasks reach --camera corner4
"""

import argparse
import io
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP
from PIL import Image

INSTRUCTIONS = {
    "reach": "reach the goal",
    "push": "push the puck to the goal",
    "pick-place": "pick up the puck and place it at the goal",
    "door-open": "open the door",
    "drawer-open": "open the drawer",
    "drawer-close": "close the drawer",
    "button-press-topdown": "press the button from above",
    "peg-insert-side": "insert the peg sideways",
    "window-open": "open the window",
    "window-close": "close the window",
}
FPS = 80
MAX_STEPS = 200
# Demonstrations take their seeds from here on, so that an evaluation's seeds give goals that they do not have.
FIRST_SEED = 10**9
# A state starts with the hand's position and the gripper's opening. The rest is about the objects and the goal.
ROBOT_WIDTH = 4
# This tells pandas, and so LeRobot, that the column `task` is the index of tasks.parquet.
_PANDAS_METADATA = {
    "index_columns": ["task"],
    "columns": [{"name": "task", "pandas_type": "unicode", "numpy_type": "object"}],
}


class MetaWorld(gymnasium.Env):
    """One of Meta-World's tasks. The seed of a reset places the objects and the goal, and success ends the episode.

    Without `camera`, an observation is the whole state. With it, an observation is `{"agent_pos": state, "pixels":
    {camera: frame}}`. With `robot_only`, the state leaves out the objects and the goal, so only a camera shows them.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012

    def __init__(
        self,
        task: str,
        camera: str | None = None,
        image_size: int = 96,
        robot_only: bool = False,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode = render_mode
        self._camera = camera
        self._image_size = image_size
        self._renderer: mujoco.Renderer | None = None
        self._env = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
        # Meta-World has no public way to draw a goal at each reset. These private attributes are why it is pinned.
        self._env._set_task_called = True
        self._env._freeze_rand_vec = False
        self._env.seeded_rand_vec = True
        self._env._partially_observable = False
        del self._env.sawyer_observation_space
        self._expert = ENV_POLICY_MAP[f"{task}-v3"]()
        self._state = np.zeros(self._env.observation_space.shape)
        self._state_width = ROBOT_WIDTH if robot_only else len(self._state)

        self.action_space = self._env.action_space
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self._state_width,), np.float32)
        if camera:
            pixels = gymnasium.spaces.Dict(
                {camera: gymnasium.spaces.Box(0, 255, (image_size, image_size, 3), np.uint8)}
            )
            self.observation_space = gymnasium.spaces.Dict({"agent_pos": self.observation_space, "pixels": pixels})

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._env.np_random = self.np_random
        self._state, _ = self._env.reset()
        # Meta-World moves the goal's marker without computing where that puts it in the scene.
        for name, position in self._env._target_site_config:
            self._env._set_pos_site(name, position)
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self._state, reward, _, _, info = self._env.step(np.clip(action, -1, 1))
        is_success = bool(info["success"])
        is_out_of_time = self._env.curr_path_length >= MAX_STEPS
        return self._observation(), float(reward), is_success, is_out_of_time, {"is_success": is_success}

    def expert_action(self) -> np.ndarray:
        """Returns what the task's scripted expert would do now."""
        with warnings.catch_warnings():
            # The expert warns that its action will be clipped.
            warnings.simplefilter("ignore", UserWarning)
            # Some experts write to the state that they are given.
            return np.clip(self._expert.get_action(self._state.copy()), -1, 1).astype(np.float32)

    def render(self) -> np.ndarray:
        if self._renderer is None:
            # Without multisampling, shadows and reflections, a CPU draws a frame ten times as fast.
            self._env.model.vis.quality.offsamples = 0
            self._renderer = mujoco.Renderer(self._env.model, self._image_size, self._image_size)
            self._renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
            self._renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        camera = self._camera or "corner4"
        self._renderer.update_scene(self._env.data, camera)
        frame = self._renderer.render()
        # The cameras in the corners are mounted upside down.
        return np.rot90(frame, 2).copy() if camera.startswith("corner") else frame

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def _observation(self) -> Any:
        state = self._state[: self._state_width].astype(np.float32)
        if not self._camera:
            return state
        return {"agent_pos": state, "pixels": {self._camera: self.render()}}


def demonstrate(env: MetaWorld, seed: int) -> list[dict[str, Any]] | None:
    """Returns the frames of one of the expert's episodes under LeRobot's names, or None if the expert fails."""
    observation, _ = env.reset(seed=seed)
    frames = []
    is_success = is_out_of_time = False
    while not (is_success or is_out_of_time):
        frame = {"observation.state": observation, "action": env.expert_action()}
        if isinstance(observation, dict):
            frame["observation.state"] = observation["agent_pos"]
            frame |= {f"observation.images.{name}": _png(image) for name, image in observation["pixels"].items()}
        frames.append(frame)
        observation, _, is_success, is_out_of_time, _ = env.step(frame["action"])
    return frames if is_success else None


def record(folder: Path, tasks: Sequence[str], episodes: int, first_seed: int = FIRST_SEED, **env_args: Any) -> None:
    """Writes this many successful episodes of each task as a LeRobot v3.0 dataset."""
    rows: list[dict[str, Any]] = []
    episode_rows: list[dict[str, Any]] = []
    seed = first_seed
    for task_index, task in enumerate(tasks):
        with MetaWorld(task, **env_args) as env:
            while len(episode_rows) < episodes * (task_index + 1):
                frames = demonstrate(env, seed)
                seed += 1
                if frames is None:
                    continue
                episode = {"episode_index": len(episode_rows), "tasks": [INSTRUCTIONS[task]], "length": len(frames)}
                episode |= {"data/chunk_index": 0, "data/file_index": 0}
                episode |= {"dataset_from_index": len(rows), "dataset_to_index": len(rows) + len(frames)}
                for frame_index, frame in enumerate(frames):
                    frame |= {"timestamp": np.float32(frame_index / FPS), "frame_index": frame_index}
                    frame |= {"episode_index": len(episode_rows), "index": len(rows), "task_index": task_index}
                    rows.append(frame)
                episode_rows.append(episode)
        print(f"Recorded {episodes} episodes of {task}.")

    task_rows = [{"task_index": index, "task": INSTRUCTIONS[task]} for index, task in enumerate(tasks)]
    _write_table(folder / "data/chunk-000/file-000.parquet", rows)
    _write_table(folder / "meta/episodes/chunk-000/file-000.parquet", episode_rows)
    _write_table(folder / "meta/tasks.parquet", task_rows, metadata={"pandas": json.dumps(_PANDAS_METADATA)})
    # raytrain computes its own statistics. These are for LeRobot's trainer.
    stats = {name: _stats(np.stack([row[name] for row in rows])) for name in ("observation.state", "action")}
    (folder / "meta/stats.json").write_text(json.dumps(stats))
    info = {
        "codebase_version": "v3.0",
        "robot_type": "sawyer",
        "total_episodes": len(episode_rows),
        "total_frames": len(rows),
        "total_tasks": len(tasks),
        "chunks_size": 1000,
        "fps": FPS,
        "splits": {"train": f"0:{len(episode_rows)}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": None,
        "features": {name: _feature(value) for name, value in rows[0].items()},
    }
    (folder / "meta/info.json").write_text(json.dumps(info, indent=1))


def _png(image: np.ndarray) -> dict[str, Any]:
    """Returns a frame in the struct that LeRobot uses for embedded images."""
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": ""}


def _feature(value: Any) -> dict[str, Any]:
    """Returns a column's entry of `features` in info.json, given one of its values."""
    if isinstance(value, dict):
        width, height = Image.open(io.BytesIO(value["bytes"])).size
        return {"dtype": "image", "shape": [height, width, 3], "names": ["height", "width", "channels"]}
    array = np.atleast_1d(value)
    return {"dtype": array.dtype.name, "shape": list(array.shape), "names": None}


def _stats(values: np.ndarray) -> dict[str, list[float]]:
    return {name: getattr(values, name)(axis=0).tolist() for name in ("mean", "std", "min", "max")}


def _write_table(file: Path, rows: list[dict[str, Any]], metadata: dict[str, str] | None = None) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the dataset")
    parser.add_argument("--tasks", nargs="+", choices=INSTRUCTIONS, default=list(INSTRUCTIONS), metavar="TASK")
    parser.add_argument("--episodes", type=int, default=50, help="of each task")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--camera", help="one of Meta-World's cameras to record, such as corner4 or gripperPOV")
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--robot-only", action="store_true", help="leave the objects and the goal out of the state")
    arguments = parser.parse_args()
    if arguments.episodes < 1:
        parser.error("--episodes must be at least 1")
    if arguments.folder.exists() and any(arguments.folder.iterdir()):
        parser.error(f"{arguments.folder} is not empty. Give a new folder.")
    record(**vars(arguments))


if __name__ == "__main__":
    main()
