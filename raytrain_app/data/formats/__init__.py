"""Reads each kind of source. Start reading at `reader`, which says what preparation expects of a format.

`tables` has the reader for every task that reads rows. The task's layout reaches it as one of the `schemas`.

1. `selection` chooses the files, with `splits` and `hub_repositories`.
2. The source is divided into `RowReader`s. Each returns some rows as an Arrow table, in the `Rows` of `records`.
   `files` does that for Parquet, and hands other files to `json_lines`, `npz`, `spreadsheets`, `webdataset` and
   `arrow_files`. `images` and `labelled_images` do it for folders, and `objects` for Python datasets.
3. `blocks` takes those rows through `column_map`, which gives them the task's names, and then through a converter.
4. `dense` converts rows to dense columns, `sequences` to token sequences, and `raw_values` for a user's own layout.
   `dense` checks its columns with `column_doubts`, and hands those of images to `image_columns`.

`lerobot` has the reader for robots' data. `lerobot_meta` reads the metadata, `lerobot_index` finds the episodes,
and `lerobot_rows` reads them. `camera_frames` gives each row its picture, from `camera_pictures` or from a video: there
`video_clips` finds the episode's clip, `video` decodes it, and `video_alignment` matches its frames to the rows.

Both readers use `parquet` to open Parquet files and to convert Arrow columns to NumPy.
"""
