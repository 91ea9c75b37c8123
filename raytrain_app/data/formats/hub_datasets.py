"""Gets the image files out of a Hugging Face `datasets.Dataset`, before that library decodes and formats them.

Its formats each give another layout, and its decoding hides what was lost. It is recognised by its attributes, to
save importing it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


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
