"""Tells a dataset's training files from its held-out ones by their names."""

import re
from collections.abc import Iterable, Iterator

from raytrain_app.data.findings import Finding
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")
# Hugging Face names each file after its split, as in `train-00001-of-00004.parquet`.
_NUMBERED_FILE = re.compile(r"(.+)-\d{5}-of-\d{5}.*")
# A source's `split` takes the first of these that a dataset has.
_WORDS_BY_SPLIT = {"train": ("train",), "validation": ("validation", "valid", "val", "dev", "eval", "test")}


def choose_split(names: Iterable[str], split: str) -> str | None:
    """Returns the name, of a folder or of a dataset's split, that a source's `split` asks for."""
    name_by_word = {match[1]: name for name in names if (match := SPLIT_WORD.fullmatch(name.lower()))}
    return next((name_by_word[word] for word in _WORDS_BY_SPLIT[split] if word in name_by_word), None)


def split_word(folder: Location, file: Location) -> str | None:
    """The last word decides, because `train_test_data/test.parquet` is a test file."""
    words = SPLIT_WORD.findall(file.path.removeprefix(folder.path).lower())
    return words[-1] if words else None


def files_of_split(folder: Location, files: list[Location], split: str) -> tuple[list[Location], list[Location]]:
    """Returns the files for a source's `split`, and those that are left out for having no split in their names.

    Files that are not divided into several splits are all used.
    """
    words = [split_word(folder, file) for file in files]
    known_words = sorted({word for word in words if word})
    if len(known_words) < 2:
        return files, []
    chosen = choose_split(known_words, split)
    if chosen is None:
        raise JobError(
            f"{folder} has the splits {format_list(known_words)}, and none is for `split: {split}`. "
            "Choose the files with a glob in this source's `path`."
        )
    chosen_files = [file for file, word in zip(files, words, strict=True) if word == chosen]
    return chosen_files, [file for file, word in zip(files, words, strict=True) if word is None]


def pooled_part_findings(folder: Location, tables: list[Location]) -> Iterator[Finding]:
    """Names a source that takes several splits or subsets of a Hugging Face dataset, such as `train` and `extra`."""
    parts = set()
    for file in tables:
        # Folders with numbers in their names are usually just the shards of a large dataset.
        subfolders = [
            name for name in file.path.removeprefix(folder.path).split("/")[1:-1] if not re.search(r"\d", name)
        ]
        numbered = _NUMBERED_FILE.fullmatch(file.name)
        parts.add("/".join([*subfolders, f"{numbered[1]}-*" if numbered else "*"]))
    if len(parts) > 1:
        yield Finding(
            f"The files {format_list(sorted(parts))} are used alike, and may be different splits or subsets. "
            "Choose among them, or take them all, with a glob in this source's `path`."
        )


def pooled_split_findings(folder: Location, tables: list[Location]) -> Iterator[Finding]:
    """Names a source that holds a dataset's training and test files together."""
    splits = {word for file in tables if (word := split_word(folder, file))}
    if "train" in splits and len(splits) > 1:
        yield Finding(
            f"The files are named after the splits {format_list(sorted(splits))}, and all are used alike. "
            "Choose the training files with a glob, and give held-out ones a source with `split: validation`."
        )
