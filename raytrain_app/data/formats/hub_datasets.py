"""Reads what Hugging Face's `datasets` adds to a table: its `Image` and `ClassLabel` features, and its splits.

Image files are taken before that library decodes them, because its formats each give another layout, and its decoding
hides what was lost. Its objects are recognised by their attributes, to save importing it.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from raytrain_app.data.formats.records import NamedClasses
from raytrain_app.data.formats.splits import choose_split
from raytrain_app.errors import JobError, format_list

# An Arrow schema has the features in JSON under this key of its metadata.
_METADATA_KEY = b"huggingface"

SchemaMetadata = Mapping[bytes, bytes] | None


def split_of(dataset: Any, name: str, split: str) -> Any:
    """Returns the part of a `DatasetDict` that a source's `split` asks for. Any other dataset is returned as it is."""
    if not isinstance(dataset, Mapping) or not hasattr(dataset, "cast_column"):
        return dataset
    keys = [str(key) for key in dataset]
    chosen = choose_split(keys, split) or (keys[0] if len(keys) == 1 and keys != ["train"] else None)
    if chosen is None:
        raise JobError(
            f"{name} has the splits {format_list(keys)}, and none is for `split: {split}`. Give one of them alone."
        )
    return dataset[chosen]


def dataset_classes(dataset: Any) -> list[NamedClasses]:
    """Returns a dataset's `ClassLabel` columns. Under a transform, its items may hold other ids than those."""
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping) or not hasattr(features, "to_dict") or not hasattr(dataset, "format"):
        return []
    return [] if dataset.format["type"] == "custom" else list(_class_labels(features.to_dict()))


def declared_classes(metadata: SchemaMetadata) -> list[NamedClasses]:
    """Returns the `ClassLabel` columns of a Parquet or Arrow file that `datasets` wrote."""
    return list(_class_labels(_features(metadata)))


def renamed_features(metadata: SchemaMetadata, source_by_name: Mapping[str, str]) -> SchemaMetadata:
    """Returns a schema's metadata, with each column's feature under that column's new name."""
    features = _features(metadata)
    if metadata is None or not features:
        return metadata
    renamed = {name: features[source] for name, source in source_by_name.items() if source in features}
    return {**metadata, _METADATA_KEY: json.dumps({"info": {"features": renamed}}).encode()}


def _features(metadata: SchemaMetadata) -> dict[str, Any]:
    try:
        return dict(json.loads((metadata or {})[_METADATA_KEY])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _class_labels(features: Mapping[str, Any]) -> Iterator[NamedClasses]:
    for column, feature in features.items():
        # A list of labels, such as one for each token, has its `ClassLabel` inside.
        while isinstance(feature, Mapping) and "feature" in feature:
            feature = feature["feature"]
        if isinstance(feature, Mapping) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            yield NamedClasses(column, [str(name) for name in feature["names"]])


def with_encoded_images(dataset: Any) -> Any:
    """Returns a view whose `Image` columns give `{bytes, path}`. Any other dataset is returned as it is."""
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping) or not hasattr(dataset, "cast_column") or not hasattr(dataset, "format"):
        return dataset
    image_features = {name: feature for name, feature in features.items() if type(feature).__name__ == "Image"}
    # A transform expects decoded images, and a format with a dtype asks for arrays. Both are the user's own choice.
    if not image_features or dataset.format["type"] == "custom" or "dtype" in dataset.format["format_kwargs"]:
        return dataset
    for name, feature in image_features.items():
        dataset = dataset.cast_column(name, replace(feature, decode=False))
    return EncodedImages(dataset, image_features)


@dataclass(frozen=True)
class EncodedImages:
    dataset: Any
    image_features: dict[str, Any]

    @property
    def is_formatted(self) -> bool:
        return self.dataset.format["type"] is not None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        item = self.dataset[row]
        for name, feature in self.image_features.items():
            value = item.get(name) if isinstance(item, dict) else None
            if value is None:
                continue
            # Only the library can open its own addresses, such as those inside an archive.
            has_address = value["bytes"] is None and "://" in (value["path"] or "")
            if feature.mode or has_address:
                item[name] = replace(feature, decode=True).decode_example(value)
        return item
