"""Reads each kind of source. Start reading at `reader`, which says what preparation expects of a format.

`tables` has the reader for every task that reads rows. It works in two stages.

1. `selection` chooses the files. `files`, `json_lines`, `npz`, `images` and `objects` divide a source into
   `RowReader`s. Each returns some rows as an Arrow table, in the `Rows` of `records`.
2. `dense` converts those rows to dense columns, or `sequences` converts them to token sequences. `dense` checks its
   columns with `column_doubts`, and hands those of images to `image_columns`, which uses `image_decoding`.

`lerobot` has the reader for robots' data. `lerobot_meta` reads the metadata, `lerobot_index` finds the episodes,
and `lerobot_rows` reads them. `camera_frames` gives each row its picture, from `camera_pictures` or from a video: there
`video_clips` finds the episode's clip, `video` decodes it, and `video_alignment` matches its frames to the rows.

Both readers use `parquet` to open Parquet files and to convert Arrow columns to NumPy.
"""
