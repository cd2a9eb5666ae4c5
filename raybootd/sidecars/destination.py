"""Where logs are copied to: a folder, or a URL through fsspec."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from raybootd.errors import RaybootdError
from raybootd.host.folders import write_whole
from raybootd.sidecars import trim

CHUNK = 1 << 20
# S3's smallest part. fsspec's default is ten times that, and is held in memory.
URL_BLOCK = 5 << 20


class Destination(Protocol):
    # Only new bytes need writing.
    appends: bool

    def size(self, name: str) -> int | None: ...

    def read(self, name: str, start: int, end: int) -> bytes: ...

    def write(self, name: str, source: BinaryIO, size: int) -> int:
        """Make the file the first `size` bytes of `source`, of which it is a beginning. Returns the bytes written."""

    def listing(self, prefix: str) -> list[tuple[float, int, str]]:
        """The time, size and name of each file under it."""

    def replace(self, name: str, data: bytes) -> None: ...

    def delete(self, name: str) -> None: ...


def _pour(source: BinaryIO, target: Any, start: int, end: int) -> int:
    source.seek(at := start)
    while at < end and (chunk := source.read(min(CHUNK, end - at))):
        target.write(chunk)
        at += len(chunk)
    return at - start


class Folder:
    appends = True

    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def size(self, name: str) -> int | None:
        try:
            return (self._root / name).stat().st_size
        except FileNotFoundError:
            return None

    def read(self, name: str, start: int, end: int) -> bytes:
        with (self._root / name).open("rb") as file:
            return os.pread(file.fileno(), end - start, start)

    def write(self, name: str, source: BinaryIO, size: int) -> int:
        path = self._root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            return _pour(source, file, file.tell(), size)

    def listing(self, prefix: str) -> list[tuple[float, int, str]]:
        found = ((entry.stat(), name) for entry, name in trim.files(str(self._root / prefix), f"{prefix}/"))
        return [(stat.st_mtime, stat.st_size, name) for stat, name in found]

    def replace(self, name: str, data: bytes) -> None:
        write_whole(self._root / name, data, mode=0o666)

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is not empty yet
            os.removedirs((self._root / name).parent)


class Url:
    """An object store cannot append, so a file that has grown is written again whole."""

    appends = False

    def __init__(self, url: str) -> None:
        import fsspec

        self.files, self.root = fsspec.url_to_fs(url, use_listings_cache=False)

    def size(self, name: str) -> int | None:
        try:
            return int(self.files.size(f"{self.root}/{name}"))
        except FileNotFoundError:
            return None

    def read(self, name: str, start: int, end: int) -> bytes:
        return bytes(self.files.cat_file(f"{self.root}/{name}", start, end))

    def write(self, name: str, source: BinaryIO, size: int) -> int:
        path = f"{self.root}/{name}"
        if "s3" not in self.files.protocol:  # there, making a folder would make a bucket
            self.files.makedirs(path.rpartition("/")[0], exist_ok=True)
        with self.files.open(path, "wb", block_size=URL_BLOCK) as file:
            return _pour(source, file, 0, size)

    def listing(self, prefix: str) -> list[tuple[float, int, str]]:
        """Backends name a file's time in different ways, so the one in its folder's name stands for it."""
        found = self.files.find(f"{self.root}/{prefix}", detail=True)
        names = {path.removeprefix(f"{self.root}/"): info["size"] for path, info in found.items()}
        began = {name: re.sub(r"\D", "", name.removeprefix(prefix).split("/")[1])[:14] for name in names}
        return [(float(began[name] or 0), size, name) for name, size in names.items()]

    def replace(self, name: str, data: bytes) -> None:
        self.files.pipe_file(f"{self.root}/{name}", data)

    def delete(self, name: str) -> None:
        self.files.rm_file(f"{self.root}/{name}")


def connect(where: str) -> Destination:
    return Url(where) if "://" in where else Folder(where)


def read_all(where: str, pattern: str) -> list[tuple[str, bytes]]:
    """The path and content of each file that matches."""
    try:
        if "://" not in where:
            return [(str(path.absolute()), path.read_bytes()) for path in Path(where).glob(pattern)]
        url = Url(where)
        return [(path, url.files.cat_file(path)) for path in url.files.glob(f"{url.root}/{pattern}")]
    except Exception as error:  # each of fsspec's backends raises its own kinds
        raise RaybootdError(f"cannot read {where}: {error}") from error
