"""Finds the keys of a section that the user has changed, and words the warning about them."""

from collections.abc import Iterable, Iterator

from raytrain_app.config.schema import Section


def is_changed(section: Section, key: str) -> bool:
    """Returns whether the key's value is not the schema's default."""
    return getattr(section, key) != type(section).model_fields[key].default


def no_effect(section: Section, prefix: str, keys: Iterable[str], reason: str) -> Iterator[str]:
    """Yields one warning about all of these keys that are changed, if any is. `prefix` is the section's dotted key."""
    changed_keys = [f"{prefix}.{key}" for key in keys if is_changed(section, key)]
    if changed_keys:
        verb = "has" if len(changed_keys) == 1 else "have"
        yield f"{', '.join(changed_keys)} {verb} no effect, because {reason}."
