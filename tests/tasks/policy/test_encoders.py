"""The default network's pretrained encoders, and its history of frames."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch

import raytrain_app
from raytrain_app.config.jobfile import dump_job
from raytrain_app.engine.guard.tracked import TrackedTensor
from raytrain_app.errors import JobError
from raytrain_app.integrations.image_encoders import own_size, pixel_statistics
from raytrain_app.job.resolver import resolve
from raytrain_app.model_state.slots import find_slots
from raytrain_app.tasks.policy import UnseenInputWarning
from tests.support import videos
from tests.support.jobs import exported, policy_job, run_engine
from tests.tasks.policy import encoders, robots
from tests.tasks.policy.encoders import TEXTS, camera_job, train

pytestmark = pytest.mark.slow

LORA = {"finetune__lora": {"r": 2, "target_modules": "all-linear"}}
TRAINED = {"task__model_args__train_encoder": True}
FRAME = np.random.default_rng(1).integers(256, size=(12, 12, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return encoders.write_robot(tmp_path_factory.mktemp("encoders") / "bot")


@pytest.fixture(scope="module")
def vit(root):
    encoders.image_encoder(root.parent / "vit", "vit")
    return root.parent / "vit"


def test_an_encoder_sees_what_its_own_processor_would_give_it(root, vit):
    import transformers

    task = resolve(camera_job(root, vit)).build_task()
    assert task.settings.image_size == 24
    vision = task.build_model().vision
    seen = {}
    vision.backbone.register_forward_pre_hook(lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True)
    image = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
    vision(torch.from_numpy(image).permute(2, 0, 1)[None])
    processor = transformers.AutoImageProcessor.from_pretrained(vit)
    expected = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(seen["pixel_values"], expected)
    assert resolve(camera_job(root, vit, task__image_size=16)).config.task["image_size"] == 16


@pytest.mark.parametrize(
    ("settings", "size", "mean", "std"),
    [
        ({"size": 224, "image_mean": 0.5, "image_std": 0.25}, 224, 0.5, 0.25),
        ({"size": {"height": 64, "width": 64}, "crop_size": 32, "do_center_crop": False}, 64, 0.485, 0.229),
        ({"do_normalize": False, "image_mean": [0.5] * 3}, 40, 0, 1),
        ({"rescale_factor": 1 / 127.5, "image_mean": [1] * 3, "image_std": [1] * 3}, 40, 0.5, 0.5),
    ],
)
def test_the_forms_of_a_processors_settings_are_understood(tmp_path, settings, size, mean, std):
    (tmp_path / "config.json").write_text(json.dumps({"vision_config": {"image_size": 40}}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    statistics = pixel_statistics(str(tmp_path))
    assert (own_size(str(tmp_path)), statistics.mean[0], statistics.std[0]) == pytest.approx((size, mean, std))


def test_a_run_that_exists_keeps_its_size_and_the_place_of_its_adapters(root, vit, tmp_path):
    job = camera_job(root, vit, run__storage=str(tmp_path), run__name="old", **LORA)
    # An earlier release wrote out a size of 96, and adapted the whole network.
    (tmp_path / "old").mkdir()
    (tmp_path / "old/config.yaml").write_text(dump_job(job.model_copy(update={"task": job.task | {"image_size": 96}})))
    config = resolve(job).config
    assert config.task["image_size"] == 96
    assert config.task["model_args"] == job.task["model_args"]
    assert (config.optim.lr, config.optim.groups) == (2e-4, [])


@pytest.mark.parametrize(
    ("model_type", "keys", "rate"),
    [
        ("resnet", TRAINED, 5e-5),
        ("dinov2", TRAINED | {"optim__groups": [{"match": "vision.backbone.*", "lr": 1e-4}]}, 1e-4),
        ("vit", LORA, 2e-4),
    ],
)
def test_an_encoder_trains_at_its_own_rate(root, tmp_path, model_type, keys, rate):
    original = encoders.image_encoder(tmp_path / "encoder", model_type).state_dict()
    one_step = {"train__steps": 1, "optim__schedule": "constant", "optim__warmup_steps": 0}
    job = camera_job(root, tmp_path / "encoder", **keys, **one_step)
    resolved = resolve(job)
    assert resolved.warnings == []
    torch.manual_seed(job.run.seed)
    initial_head = resolved.build_task().build_model().vision.head.maps.weight
    train(job, tmp_path / "run")
    model = raytrain_app.load(tmp_path / "run", weights="model").model

    # AdamW's first update moves a weight by its learning rate. An adapter's matrix B starts at zero.
    moves = {}
    for name, values in model.vision.backbone.state_dict().items():
        if "lora_A" not in name:
            start = 0 if "lora_B" in name else original[name.replace(".base_layer", "")]
            moves[name] = (values - start).abs().max().item()
    assert max(moves.values()) == pytest.approx(rate, rel=0.01)
    assert not any(move for name, move in moves.items() if "running" in name or "base_layer" in name)
    head_move = (model.vision.head.maps.weight - initial_head).abs().max().item()
    assert head_move == pytest.approx(resolved.build_task().default_lr(resolved.build_task().settings), rel=0.01)


@pytest.mark.parametrize(
    ("model_type", "keys", "other_keys"),
    [
        ("resnet", TRAINED, {"scaling__shard": "full"}),
        ("vit", LORA, {"train__gradient_checkpointing": True}),
    ],
)
def test_faults_a_resume_and_another_worker_count_change_nothing(root, tmp_path, model_type, keys, other_keys):
    encoders.image_encoder(tmp_path / "encoder", model_type)
    encoders.text_encoder(tmp_path / "text")
    keys = keys | {"task__image_history": 1, "task__model_args__text_encoder": str(tmp_path / "text")}
    keys |= {"optim__name": "sgd", "optim__lr": 0.05, "optim__schedule": "constant", "optim__warmup_steps": 0}
    keys |= {"optim__groups": [{"match": "vision.backbone.*", "lr": 0.02}], "train__steps": 4}
    nan = {"step": 1, "kind": "nonfinite_input", "samples": 1}
    oom = {"step": 2, "kind": "oom", "phase": "backward"}

    def job(**changes):
        return camera_job(root, tmp_path / "encoder", **keys | changes)

    train(job(guard__faults=[nan]), tmp_path / "plain")
    metrics = train(job(guard__faults=[nan, oom], train__steps=2), tmp_path / "rough")
    assert "nonfinite_input" in repr(metrics)
    assert "'oom'" in repr(metrics)
    run_engine(job(**other_keys), tmp_path / "rough", world_size=2)
    plain, rough = (
        {name: values for name, values in exported(tmp_path / run).items() if name.startswith("model/")}
        for run in ("plain", "rough")
    )
    torch.testing.assert_close(rough, plain, rtol=0, atol=1e-5)
    policy = raytrain_app.load(tmp_path / "rough/final")
    assert np.isfinite(policy.controller().act([0, 0], images=FRAME, text="raise the block")).all()


def test_init_from_keeps_the_place_of_the_adapters(root, vit, tmp_path):
    train(camera_job(root, vit, train__steps=1, task__image_size=16, **LORA), tmp_path / "run")
    task = resolve(camera_job(root, vit, run__init_from=str(tmp_path / "run"))).config.task
    assert (task["image_size"], task["model_args"]["train_encoder"]) == (16, True)
    with pytest.raises(JobError, match="decides where adapters go"):
        resolve(camera_job(root, vit, run__init_from=str(tmp_path / "run"), task__model_args__train_encoder=False))


def test_earlier_frames_show_which_way_something_moves(tmp_path):
    def spot(x):
        image = np.full((24, 24, 3), 60, np.uint8)
        image[8:14, x : x + 4] = (255, 0, 0)
        return image

    def episode(rng, episode_index):
        positions = rng.integers(20, size=robots.EPISODE_LENGTH)
        moves = np.diff(positions, prepend=positions[0])
        frames = [videos.png(spot(x)) for x in positions]
        return robots.episode_columns([[0.0]] * len(moves), moves[:, None]) | {"observation.images.top": frames}

    root = robots.write_robot(tmp_path / "bot", episode, episodes=30)
    videos.declare(root, "observation.images.top", "image")
    keys = {"data__sources__0__cameras": ["top"], "task__image_size": 24, "task__horizon": 1, "task__image_history": 1}
    keys |= {"task__objective": "regression", "task__context_dropout": 0, "train__batch_size": 16, "train__steps": 200}
    controller = robots.train_policy(tmp_path, root, **keys).controller(replan=1)
    actions = [controller.act([0], images=spot(x)).item() for x in (2, 10, 18, 10)]
    assert actions == pytest.approx([0, 8, 8, -8], abs=3)


def test_a_reworded_instruction_works_without_the_encoders_origin(root, tmp_path, caplog):
    reference, tokenizer = encoders.text_encoder(tmp_path / "text")
    keys = {"task__model_args__text_encoder": str(tmp_path / "text"), "task__objective": "regression"}

    def forbid_encoding(trainer):
        trainer.state.model.text.backbone.model.forward = None

    job = policy_job(root, train__steps=60, optim__lr=0.02, task__context_dropout=0, **keys)
    train(job, tmp_path / "run", prepare=forbid_encoding)
    shutil.rmtree(tmp_path / "text")
    policy = raytrain_app.load(tmp_path / "run/final", weights="model")

    texts = [*TEXTS, "raise the block", "Shove sphere!"]
    with warnings.catch_warnings(action="error"):
        actions = policy.predict(embodiment="bot", state=np.zeros((4, 2)), text=texts)[:, 0, 0]
    policy.predict(embodiment="bot", state=[0, 0], text="raise the block")
    assert caplog.messages.count(f"The policy takes 'raise the block' for its instruction {TEXTS[0]!r}.") == 1
    assert actions[:2] == pytest.approx([1, -1], abs=0.3)
    assert actions[2:] == pytest.approx(actions[:2], abs=1e-5)
    with pytest.warns(UnseenInputWarning, match="not trained on an instruction like 'fold a towel'. The nearest is"):
        policy.predict(embodiment="bot", state=[0, 0], text="fold a towel")

    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    sums = (reference(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(dim=1)
    torch.testing.assert_close(policy.model.text.backbone.embed(texts), torch.nn.functional.normalize(sums.detach()))


def test_without_matching_a_new_text_keeps_its_own_embedding(root, tmp_path):
    encoders.text_encoder(tmp_path / "text")
    job = policy_job(root, task__model_args__text_encoder=str(tmp_path / "text"), task__model_args__match_text=False)
    lift, push, reworded, blank = resolve(job).build_task().build_model().text([*TEXTS, "raise the block", " "], None)
    assert 0 < torch.dist(reworded, lift) < torch.dist(reworded, push)
    assert not blank.any()


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_a_model_with_two_towers_serves_as_both_encoders(root, tmp_path, model_type):
    reference, tokenizer = encoders.two_towers(tmp_path / "both", model_type)
    job = camera_job(root, tmp_path / "both", task__model_args__text_encoder=str(tmp_path / "both"), **TRAINED)
    task = resolve(job).build_task()
    model = task.build_model()
    model.vision(torch.zeros(1, 3, 16, 16)).sum().backward()
    assert all(each.requires_grad == (each.grad is not None) for each in model.vision.parameters())

    rebuilt = task.rebuild_model(json.loads(json.dumps(task.describe_model(model))))
    rebuilt.load_state_dict(model.state_dict())
    padding = {"padding": "max_length", "max_length": 12} if model_type == "siglip" else {}
    expected = reference.text_model(tokenizer(TEXTS, return_tensors="pt", **padding).input_ids).pooler_output
    torch.testing.assert_close(rebuilt.text.backbone.embed(TEXTS), torch.nn.functional.normalize(expected.detach()))


def test_the_guard_need_not_copy_frozen_encoders_in_each_step(root, vit, tmp_path):
    encoders.text_encoder(tmp_path / "text")
    model = (
        resolve(camera_job(root, vit, task__model_args__text_encoder=str(tmp_path / "text"))).build_task().build_model()
    )
    for name, slot in find_slots(model).items():
        if slot.is_parameter and not slot.get().requires_grad:
            tracked = TrackedTensor(slot)
            tracked.save_lazily()
            assert not tracked.is_touched(), name


def test_a_model_of_the_wrong_kind_is_refused(root, vit, tmp_path):
    encoders.text_encoder(tmp_path / "text")
    with pytest.raises(JobError, match=r"task\.model_args\.text_encoder"):
        resolve(policy_job(root, task__model_args__text_encoder=str(vit))).build_task().build_model()
    with pytest.raises(JobError, match="Name a vision model"):
        resolve(camera_job(root, tmp_path / "text")).build_task().build_model()
