"""Reads a source of files in place, through a cache of bounded size on each node. Start reading at `rows`.

A source is divided into shards. A shard is a file, some row groups of a Parquet file, or some episodes of a robot. The
word has its other meaning, a rank's part of a batch, only outside this package.

Before training, `tables` and `robots` list a source's shards, describe it from a few of them, and hold some rows out.
`budget` decides how many shards fit in the cache, and so how many are shuffled together.

At each step:

1. `shuffle` says which rows come next. It takes them from a few shards at a time, which are called a window.
2. `rows` finds each shard in the node's `shard_cache`, where it is an ordinary store.
3. A shard that is not there is converted by `table_shards` or `camera_shards`, with the ordinary readers. They read
   through `fetching`, which waits out a network error and notices a file that has changed.
"""
