"""Gives freed memory back to the system while a model's tensors come and go.

glibc keeps tensors of up to 32 MiB in its heap. Small objects split the gaps that dropped ones leave, so the next one
does not fit, and the heap would grow to the size of the whole model.
"""

import ctypes
import mmap
import platform
from pathlib import Path

_TRIM_EVERY_BYTES = 32 * 2**20
# Memory that has been given back is slow to use again, so training may leave this much unused.
_ALLOWED_WASTE_BYTES = 320 * 2**20
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


class _Heap:
    def __init__(self) -> None:
        self._bytes_since_trim = 0
        # This is the most memory that has stayed resident after a trim of `limit_waste`.
        self._most_needed_bytes = 0

    def count_temporary(self, byte_count: int) -> None:
        """Call it for each tensor that has been dropped, or soon will be."""
        self._bytes_since_trim += byte_count
        if self._bytes_since_trim >= _TRIM_EVERY_BYTES and _HAS_GLIBC:
            self._bytes_since_trim = 0
            ctypes.CDLL(None).malloc_trim(0)

    def limit_waste(self) -> None:
        """Trims the heap if the process holds much more memory than it has ever needed. The check is cheap."""
        if _HAS_GLIBC and _resident_bytes() > self._most_needed_bytes + _ALLOWED_WASTE_BYTES:
            ctypes.CDLL(None).malloc_trim(0)
            self._most_needed_bytes = max(self._most_needed_bytes, _resident_bytes())


def _resident_bytes() -> int:
    _, resident_pages, *_ = Path("/proc/self/statm").read_bytes().split()
    return int(resident_pages) * mmap.PAGESIZE


HEAP = _Heap()
