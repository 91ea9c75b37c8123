"""Reads each kind of source. Start reading at `reader`, which says what preparation expects of a format.

`tables` has the reader for every task that reads rows. It works in two stages.

1. `files`, `json_lines`, `images` and `objects` divide a source into `RowReader`s. Each returns some rows as an Arrow
   table, in the `Rows` of `records`.
2. `tables` converts those rows to dense columns, or `sequences` converts them to token sequences.

`lerobot` has the reader for robots' data. `lerobot_meta` finds the episodes for it, and `video` decodes camera frames.
Both readers use `parquet` to open Parquet files and to convert Arrow columns to NumPy.
"""
