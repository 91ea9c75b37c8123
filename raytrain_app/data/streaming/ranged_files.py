"""Reads only the parts of a file that are asked for, such as one clip of a video or the headers of a tar."""

import io
import os
from collections import OrderedDict
from collections.abc import Callable

# A request is at least this large. It grows for as long as the file is read straight on.
_MIN_REQUEST_BYTES = 2 << 10
_MAX_READ_AHEAD_BYTES = 4 << 20
# A request is at most this share of the bytes that were read straight before it, which bounds what is fetched in vain.
_READ_AHEAD_SHARE = 0.25
# Reading through a gap of this size is quicker than another request.
_MAX_GAP_BYTES = 8 << 10
_MAX_KEPT_BYTES = 64 << 20
_MAX_KEPT_RANGES = 256


class RangeCache:
    """The most recently used parts of one file. `request` takes a size and an offset, and fetches those bytes."""

    def __init__(self, request: Callable[[int, int], bytes], size: int) -> None:
        self.size = size
        self._request = request
        # The keys are offsets. The range that was used last comes last.
        self._ranges: OrderedDict[int, bytes] = OrderedDict()
        # The latest requests have fetched these bytes straight through.
        self._run = range(0)

    def read(self, start: int, stop: int) -> bytes:
        pieces = []
        while start < stop and (piece := self._piece(start, stop)):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)

    def _piece(self, start: int, stop: int) -> bytes:
        """Returns some bytes from `start` on, and none from `stop` on."""
        for offset, data in reversed(self._ranges.items()):
            if offset <= start < offset + len(data):
                self._ranges.move_to_end(offset)
                return data[start - offset : stop - offset]

        goes_on = self._run.stop <= start <= self._run.stop + _MAX_GAP_BYTES
        run_start = self._run.start if goes_on else start
        ahead_bytes = min(int((start - run_start) * _READ_AHEAD_SHARE), _MAX_READ_AHEAD_BYTES)
        next_kept = min((offset for offset in self._ranges if offset > start), default=self.size)
        data = self._request(min(max(stop - start, _MIN_REQUEST_BYTES, ahead_bytes), next_kept - start), start)
        self._run = range(run_start, start + len(data))
        self._ranges[start] = data
        while len(self._ranges) > _MAX_KEPT_RANGES or sum(map(len, self._ranges.values())) > _MAX_KEPT_BYTES:
            self._ranges.popitem(last=False)
        return data[: stop - start]


class RangedFile(io.RawIOBase):
    def __init__(self, ranges: RangeCache) -> None:
        self._ranges = ranges
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._ranges.size}[whence]
        self._position = origin + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._ranges.size if size is None or size < 0 else min(self._position + size, self._ranges.size)
        data = self._ranges.read(self._position, stop)
        self._position += len(data)
        return data
