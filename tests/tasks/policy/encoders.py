"""Tiny pretrained encoders in folders, and a robot with a camera and two instructions."""

import json

import numpy as np
import torch

from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.job.resolver import resolve
from tests.support import datasets, videos
from tests.support.jobs import policy_job, trainer_io

TEXTS = ["lift the cube", "push the ball"]
# Each word has the same vector as the one that it rewords.
SYNONYMS = {"raise": "lift", "block": "cube", "shove": "push", "sphere": "ball"}
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *SYNONYMS, *SYNONYMS.values()]
_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_IMAGE_MODELS = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
    "vit": _TRANSFORMER | {"patch_size": 8, "image_size": 24, "hidden_dropout_prob": 0.3},
    "dinov2": _TRANSFORMER | {"patch_size": 8, "image_size": 48},
}
PROCESSOR = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.25, 1], "size": {"shortest_edge": 32}, "crop_size": 24}


def image_encoder(folder, model_type):
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(model_type, **_IMAGE_MODELS[model_type])
    )
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return model.eval()


def text_encoder(folder, width=128):
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(_WORDS), **_TRANSFORMER | {"hidden_size": width})
    model = transformers.BertModel(config)
    table = model.embeddings.word_embeddings.weight.data.normal_()
    for word, original in SYNONYMS.items():
        table[_WORDS.index(word)] = table[_WORDS.index(original)] + 0.3 * torch.randn(len(table[0]))
    model.save_pretrained(folder)
    return model.eval(), _save_tokenizer(folder)


def two_towers(folder, model_type):
    import transformers

    text = _TRANSFORMER | {"vocab_size": len(_WORDS), "max_position_embeddings": 12}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    vision = _TRANSFORMER | {"patch_size": 8, "image_size": 16}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = transformers.AutoModel.from_config(config)
    model.save_pretrained(folder)
    return model.eval(), _save_tokenizer(folder)


def _save_tokenizer(folder):
    import transformers

    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(_WORDS)})
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_robot(root):
    """The action is 1 under the first instruction and -1 under the second. The state and the frames are noise."""
    rng = np.random.default_rng(0)
    episodes, length = 8, 4

    def replace_columns(columns):
        task_index = columns["episode_index"][0] % 2
        frames = rng.integers(256, size=(length, 12, 12, 3), dtype=np.uint8)
        return columns | {
            "observation.state": rng.normal(size=(length, 2)).tolist(),
            "action": [[1.0 - 2 * task_index]] * length,
            "task_index": [task_index] * length,
            "observation.images.top": list(map(videos.png, frames)),
        }

    datasets.lerobot(root, lengths=[length] * episodes, version="v3.0", change=replace_columns)
    datasets.write_parquet(root / "meta/tasks.parquet", {"task_index": [0, 1], "task": TEXTS})
    videos.declare(root, "observation.images.top", "image")
    return root


def camera_job(root, encoder, **keys):
    return policy_job(root, **{"data__sources__0__cameras": ["top"], "task__model_args__encoder": str(encoder)} | keys)


def train(job, folder, prepare=lambda trainer: None):
    """Trains or resumes in this process, and returns the metrics. Another would have to import transformers again."""
    resolved = resolve(job)
    folder.mkdir(exist_ok=True)
    io = trainer_io(resolved, DataShard(), folder)
    metrics = []
    io.send_metrics = metrics.append
    trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), io)
    prepare(trainer)
    trainer.run()
    return metrics
