"""Files on this machine."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Sequence

from shardflow.errors import Denied, NotFound, StorageError
from shardflow.limits import KiB
from shardflow.storage.backend import Backend, Body, Changed, File, Retry, Transient
from shardflow.storage.waiting import Watch

HEAD_BYTES = 64 * KiB  # by these and its size, a file whose time has changed is known to have been only touched
# What network and FUSE mounts report for a passing fault.
_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN}


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound("no such file; check the path") from None
    except PermissionError:
        raise Denied("permission denied; check the file's owner and mode") from None
    except OSError as error:
        raise (Transient if error.errno in _PASSING else StorageError)(error.strerror) from None


def _version(status: os.stat_result) -> str:
    return str(status.st_mtime_ns)


class _File(Body):
    """An open file, or a named pipe."""

    def __init__(self, path: str, start: int, is_long: bool) -> None:
        """A long read looks out for the file being overwritten under it, as by `cp`."""
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._head: bytes | None = None
        status = os.fstat(self._file.fileno())
        self._seen_at = status.st_mtime_ns
        if not stat.S_ISREG(status.st_mode):
            self.ranged = False
            return
        self.offset = self._file.seek(start)
        self.size = status.st_size
        self.version = _version(status)
        if is_long:
            self._head = self._read_head()

    def _read_head(self) -> bytes:
        return os.pread(self._file.fileno(), HEAD_BYTES, 0)

    def _is_overwritten(self) -> bool:
        status = os.fstat(self._file.fileno())
        was_written = status.st_mtime_ns != self._seen_at
        self._seen_at = status.st_mtime_ns
        return status.st_size != self.size or (was_written and self._read_head() != self._head)

    def read(self, count: int, watch: Watch) -> bytes:
        with _translated():
            data = self._file.read(count)
            if self._head is not None and self._is_overwritten():
                raise Changed
        return data

    def close(self) -> None:
        self._file.close()


def read_plainly(path: str, ranges: Sequence[tuple[int, int]], size: int) -> list[bytes] | None:
    """With the fewest system calls, since each hands the GIL over.

    None unless the file has that size and all goes well, so that the ordinary way to read retries or names the fault.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if os.fstat(descriptor).st_size != size:
                return None
            parts = [os.pread(descriptor, end - start, start) for start, end in ranges]
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return parts if sum(map(len, parts)) == sum(end - start for start, end in ranges) else None


class Local(Backend):
    """Its URLs are absolute paths."""

    def open(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        with _translated():
            return _File(url, start, is_long=end is None)

    def list(self, folder: str, prefix: str, deep: bool, watch: Watch) -> dict[str, File]:
        found = {}
        with contextlib.suppress(NotFound), _translated(), os.scandir(folder) as entries:
            for entry in (entry for entry in entries if entry.name.startswith(prefix)):
                if not entry.is_dir():
                    try:
                        status = entry.stat()
                        found[entry.name] = File(status.st_size, _version(status))
                    except FileNotFoundError:
                        if entry.is_symlink():  # listed, so that it is reported as missing and not silently lost
                            found[entry.name] = File(None)
                elif deep:
                    found |= {f"{entry.name}/{k}": v for k, v in self.list(entry.path, "", True, watch).items()}
        return found

    def put(self, path: str, url: str, watch: Watch, retry: Retry) -> None:
        retry(lambda: self._move(path, url))

    def _move(self, path: str, url: str) -> None:
        with _translated():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
            os.replace(path, url)

    def delete(self, url: str, watch: Watch) -> None:
        with contextlib.suppress(NotFound), _translated():
            os.unlink(url)
