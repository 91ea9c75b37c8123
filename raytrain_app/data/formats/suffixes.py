"""The endings by which each format's files are known. Names are compared in lower case."""

PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
JSON_SUFFIXES = (".json", ".json.gz")
NPZ_SUFFIXES = (".npz",)
CSV_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
ARROW_SUFFIXES = (".arrow",)

COMMON_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
# Beside images of the common formats, these are read only if they fit in. A lone GIF is often just a preview.
OTHER_IMAGE_SUFFIXES = (".gif", ".avif", ".jfif", ".jpe", ".jp2", ".apng", ".ppm", ".pgm", ".pbm", ".pnm", ".tga")
IMAGE_SUFFIXES = COMMON_IMAGE_SUFFIXES + OTHER_IMAGE_SUFFIXES
