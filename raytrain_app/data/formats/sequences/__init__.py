"""Converts rows of token ids, text or conversations to token sequences of any lengths. docs/text.md has the rules.

`converter` takes each row through these stages.

1. `columns` says which columns are read, and reads those that hold numbers.
2. `shapes` picks the columns that hold the row's text and tokenizes them, with `chats` for conversations.
3. `targets` removes the padding, and works out each position's target and the boundaries of packed sequences.
4. `suspects` looks for mistakes in rows that were tokenized elsewhere.

Each stage raises a `ValueError` for a row that cannot be used, and passes a doubt about a row to a `warn` function.
"""

from raytrain_app.data.formats.sequences.columns import is_sequence_column
from raytrain_app.data.formats.sequences.converter import SequenceConverter, sequence_settings

__all__ = ["SequenceConverter", "is_sequence_column", "sequence_settings"]
