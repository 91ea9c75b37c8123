"""Makes the import of torch and Ray faster."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused_gc() -> Iterator[None]:
    """Turns the garbage collector off around heavy imports, where it would take a fifth of the time.

    The objects that exist afterwards are frozen, so that later collections skip them. That affects the whole process,
    so use this only in a process that raytrain owns, and never in a user's script.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
