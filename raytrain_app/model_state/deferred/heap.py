"""Gives freed memory back to the system while a model's tensors come and go.

glibc keeps tensors of up to 32 MiB in its heap. Small objects split the gaps that dropped ones leave, so the next one
does not fit, and the heap would grow to the size of the whole model.
"""

import ctypes
import platform

_TRIM_EVERY_BYTES = 32 * 2**20


class _Heap:
    def __init__(self) -> None:
        self._bytes_since_trim = 0

    def count_temporary(self, byte_count: int) -> None:
        """Call it for each tensor that has been dropped, or soon will be."""
        self._bytes_since_trim += byte_count
        if self._bytes_since_trim >= _TRIM_EVERY_BYTES and platform.libc_ver()[0] == "glibc":
            self._bytes_since_trim = 0
            ctypes.CDLL(None).malloc_trim(0)


HEAP = _Heap()
