"""Tiny Hugging Face image classifiers in folders, and a job that trains them."""

import json

import torch
import transformers

from tests.support import pretrained
from tests.support.images import photo
from tests.support.jobs import table_job

MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]
SIDE = 16
SHAPES = {
    "vit": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": SIDE,
        "patch_size": 8,
    },
    "resnet": {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
}


def save_classifier(folder, kind="vit", **processor_settings):
    """Writes a model with 7 classes, and a processor that enlarges and crops even an image of the model's size."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_labels=7, **SHAPES[kind])
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    processor = {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": SIDE},
        "crop_pct": 0.8,
        "image_mean": MEAN,
        "image_std": STD,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | processor_settings))
    return str(folder)


def photos(size=(SIDE, SIDE), mode="RGB"):
    return [{"x": photo(seed, size).convert(mode), "target": seed % 3} for seed in range(12)]


def classifier_job(folder, model, overrides=None, **photo_options):
    defaults = {
        "task": {"use": "supervised", "loss": "cross_entropy", "model": model},
        "data.sources": [{"path": f"{__name__}:photos", "args": photo_options}],
        "data.validation": 0,
        "train.steps": 3,
        "train.batch_size": 4,
    }
    return table_job(folder / "unused", defaults | (overrides or {}))


def factory(folder, num_classes):
    return transformers.AutoModelForImageClassification.from_pretrained(
        folder, num_labels=num_classes, ignore_mismatched_sizes=True
    )


def with_replaced_head(folder):
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    model.classifier = torch.nn.Linear(model.classifier.in_features, 3)
    return model


def with_hook(folder):
    model = factory(folder, num_classes=3)
    model.register_forward_pre_hook(lambda module, inputs: (2 * inputs[0],))
    return model


def save_text_classifier(folder):
    """Writes a BERT whose weights are large enough for its attention to matter, and a tokenizer."""
    torch.manual_seed(0)
    config = transformers.BertConfig(**pretrained.SHAPE, initializer_range=0.5, hidden_dropout_prob=0.0)
    config.attention_probs_dropout_prob = 0.0
    transformers.BertModel(config).save_pretrained(folder)
    return pretrained.save_tokenizer(folder)


def text_factory(folder, num_classes):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=num_classes)


def texts(is_multi_label=False):
    """Returns rows of one to four token ids, padded to six."""
    rows = []
    for row in range(12):
        ids = [6 + row + position for position in range(1 + row % 4)]
        target = [float(row >> bit & 1) for bit in range(3)] if is_multi_label else row % 3
        rows.append({"x": ids + [0] * (6 - len(ids)), "target": target})
    return rows


def text_classifier_job(folder, base, overrides=None, **text_options):
    defaults = {
        "task.model_args": {"folder": base, "num_classes": 3},
        "data.sources": [{"path": f"{__name__}:texts", "args": text_options}],
    }
    return classifier_job(folder, f"{__name__}:text_factory", defaults | (overrides or {}))
