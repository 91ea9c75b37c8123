"""The node's cache keeps its limit between processes, also when one of them is killed."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from raytrain_app.data.streaming.shard_cache import Filler, ShardCache
from raytrain_app.errors import JobError
from raytrain_app.utils.file_locks import locked
from tests.data.streaming.support import bytes_on_disk

SIZE = 100_000
CACHE = ShardCache(limit_bytes=int(3.9 * SIZE), slots=8)


def filler(key, log, size=SIZE, midway=lambda: None):
    def fill(workspace):
        for name in ("first", "second"):
            workspace.reserve(size // 2 + 4096)
            (workspace.folder / name).write_bytes(key.encode() * (size // 2))
            midway()
        (workspace.folder / "done").touch()
        log.append(key)

    return Filler(key, 0, fill, load=lambda folder: folder if (folder / "done").exists() else None)


def use(key, log, **options):
    with CACHE.open(filler(key, log, **options)) as folder:
        assert (folder / "first").read_bytes()[:1] == (folder / "second").read_bytes()[-1:] == key.encode()


def test_the_least_recently_used_entry_goes_unless_it_is_being_read():
    log = []
    for key in "abcadab":
        use(key, log)
    assert log == list("abcdb")
    with CACHE.open(filler("a", log)) as folder:
        for key in "efgh":
            use(key, log)
        assert (folder / "done").exists()


def test_readers_that_want_more_than_there_is_keep_the_limit_and_fill_a_shared_entry_once():
    log = []
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: use("a", log), range(8)))
        assert log == ["a"]

        def check_limit():
            # The lock keeps entries from being evicted and replaced during the count.
            with locked(CACHE.folder / "total"):
                assert bytes_on_disk(CACHE.folder) <= CACHE.limit_bytes

        list(pool.map(lambda key: use(key, log, midway=check_limit), "bcdefghi" * 2, timeout=60))
    assert set(log) == set("abcdefghi")


def test_what_a_killed_process_has_left_is_counted_evicted_and_never_read():
    def die_midway(key):
        use(key, [], midway=lambda: os.kill(os.getpid(), signal.SIGKILL))

    for key in "abcdefghij":
        process = multiprocessing.get_context("fork").Process(target=die_midway, args=(key,))
        process.start()
        process.join(30)
        assert process.exitcode == -signal.SIGKILL
        assert SIZE // 2 <= bytes_on_disk(CACHE.folder) <= CACHE.limit_bytes
    log = []
    for key in "jkl" * 2:
        use(key, log)
    assert log == list("jkl")


def test_an_entry_over_the_limit_is_refused_and_leaves_nothing():
    with pytest.raises(JobError, match=r"data\.local_cache_gb is 0\.00039\. Raise it"):
        use("a", [], size=4 * SIZE)
    assert bytes_on_disk(CACHE.folder) < SIZE / 4
