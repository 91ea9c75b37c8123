"""Finds a model's own tokenizer, compares it with another, and packs a tokenizer into an export."""

import base64
import io
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from raytrain_app.integrations.huggingface import find_file, from_pretrained

_KEY = "task.tokenizer"
# Every saved tokenizer has at least one of these files.
_FILE_NAMES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_ANSWER = "raytrainanswer"

# These match the files from which transformers builds a tokenizer, and no weights.
_FILE_PATTERNS = (
    "config.json",
    "tokenizer*",
    "*tokens*.json",
    "*vocab*",
    "merges*",
    "dict.txt",
    "tekken.json",
    "chat_template*",
    "additional_chat_templates/*",
    "*.model",
    "*.spm",
    "*.codes",
    "*.tiktoken",
    "*.tokenizer",
)


def has_tokenizer(name: str) -> bool:
    """Returns whether a model's folder or Hub repository holds a tokenizer."""
    return bool(name) and any(find_file(name, file_name, _KEY) for file_name in _FILE_NAMES)


def vocabulary(name: str) -> dict[str, int]:
    """Returns the id of each of a tokenizer's tokens."""
    return _load(name).get_vocab()


def end_of_turn_id(name: str) -> int | None:
    """Returns the added token that the chat template puts after an answer, or None if it puts none."""
    tokenizer = _load(name)
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]
    _, _, after_answer = tokenizer.apply_chat_template(messages, tokenize=False).rpartition(_ANSWER)
    ids = tokenizer.encode(after_answer.strip(), add_special_tokens=False)
    return ids[0] if ids and ids[0] in tokenizer.added_tokens_decoder else None


def files_in(folder: Path) -> list[Path]:
    """Returns the files of the folder that a tokenizer is built from, in a fixed order."""
    return sorted({file for pattern in _FILE_PATTERNS for file in folder.glob(pattern) if file.is_file()})


def pack(name: str) -> str:
    """Returns all of a tokenizer's files as one string. The same tokenizer always gives the same string."""
    if Path(name).is_dir():
        return _pack_files(Path(name), files_in(Path(name)))
    with tempfile.TemporaryDirectory() as folder:
        _load(name).save_pretrained(folder)
        return _pack_files(Path(folder), sorted(path for path in Path(folder).rglob("*") if path.is_file()))


def _pack_files(folder: Path, paths: list[Path]) -> str:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in paths:
            # An entry that is made from a bare name has a fixed date.
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return base64.b64encode(buffer.getvalue()).decode()


def unpack(packed: str, folder: str) -> None:
    """Writes the files of a result of `pack` into the folder, from which the tokenizer can then be loaded."""
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(packed))) as archive:
        archive.extractall(folder)


def _load(name: str) -> Any:
    return from_pretrained("AutoTokenizer", name, _KEY)
