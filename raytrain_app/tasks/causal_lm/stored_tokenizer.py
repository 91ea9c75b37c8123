"""Keeps a Hugging Face tokenizer inside an export, so that the model is never used with a changed one."""

import shutil
import tempfile
import weakref

from raytrain_app.errors import JobError
from raytrain_app.integrations import tokenizer_files
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER


def pack_tokenizer(name: str) -> str | None:
    """Returns the tokenizer as a string, or None if there is none to store. A job on token ids may have none."""
    if name == BYTE_TOKENIZER:
        return None
    try:
        return tokenizer_files.pack(name) if tokenizer_files.has_tokenizer(name) else None
    except Exception:
        # This must not cost a run its export. `predict` warns if it has to use a tokenizer that was not stored.
        return None


class UnpackedTokenizer:
    """A temporary `folder` that holds a stored tokenizer, for as long as this object lives."""

    def __init__(self, packed: str) -> None:
        self.folder = tempfile.mkdtemp(prefix="raytrain-tokenizer-")
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        try:
            tokenizer_files.unpack(packed, self.folder)
        except Exception as error:
            raise JobError(f"The tokenizer in meta.json is damaged ({error}). Copy the export again.") from None
