"""A file of tokens, as it was when the run began.

The file stays open, so a run outlives one that is moved, deleted, or replaced by a rename. One that
is overwritten in place cannot be read as it was, and is refused at the next read.
"""

import contextlib
import os
import weakref
import zlib
from collections.abc import Iterator

import numpy as np

from jaxrig.data.shards import Shard, spread
from jaxrig.errors import UsageError

MOST_OPEN = 256  # of a stream's files; a process may commonly have 1,024
_SAMPLE_BLOCKS, _SAMPLE_BYTES = 4, 4096


class Held:
    def __init__(self, shard: Shard, stays_open: bool) -> None:
        self.shard, self._descriptor = shard, None
        if stays_open:
            self._descriptor = os.open(shard.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        with self._opened() as descriptor:
            self._status = os.fstat(descriptor)
            self._checksum = self._sample(descriptor)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
            return
        with self.shard.path.open("rb") as file:
            yield file.fileno()

    def _sample(self, descriptor: int) -> int:
        blocks = spread(self._status.st_size, _SAMPLE_BLOCKS, _SAMPLE_BYTES)
        return zlib.crc32(b"".join(os.pread(descriptor, size, start) for start, size in blocks))

    def _change(self, descriptor: int) -> str | None:
        then, now = self._status, os.fstat(descriptor)
        if now.st_size < then.st_size:
            return "was cut short or overwritten"
        if now.st_size == then.st_size:
            return None if now.st_mtime_ns == then.st_mtime_ns else "was overwritten"
        only_grew = self._sample(descriptor) == self._checksum
        return None if only_grew else "was overwritten"

    def read(self, start: int, count: int) -> np.ndarray:
        shard, width = self.shard, self.shard.dtype.itemsize
        try:
            with self._opened() as descriptor:
                content = os.pread(descriptor, count * width, shard.offset + start * width)
                change = self._change(descriptor)
        except OSError as error:
            change = f"became unreadable ({error.strerror})"
        if change:
            raise UsageError(
                f"{shard.path} {change} during the run",
                remedy="put it back, or keep the new one, and run the same command again",
            )
        return np.frombuffer(content, shard.dtype).astype(np.int64)
