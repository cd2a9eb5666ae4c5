"""Copying folders of growing files, so that rotation, truncation and a restart of the copier lose nothing.

A file is known by its inode, so it keeps its copy when it is renamed. When its beginning is no
longer what was copied, or another file takes its name, the new bytes go to `NAME~2`, `NAME~3` and so on.
So do those after each `trim.PART` bytes, since the file is then cut.
"""

import contextlib
import itertools
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from raybootd.core.protocol.messages import FORMAT
from raybootd.sidecars import trim
from raybootd.sidecars.destination import Destination

SEAM = 64
# Where each write is of the whole file: between flushes, once it has grown by this share, or this long has passed.
REWRITE_GROWTH = 0.1
REWRITE_AFTER = 120.0


@dataclass(slots=True)
class _Copy:
    name: str
    # -1 until the destination has been asked.
    size: int = -1
    changed_ns: int = 0
    # The last bytes that were copied. If the source still has them there, it has only grown.
    seam: bytes = b""
    written_at: float = 0.0


class Copier:
    def __init__(self, destination: Destination, index: Path) -> None:
        """`index` is a local file that remembers which copy is whose."""
        self._destination, self._index = destination, index
        self._copies: dict[tuple[str, int], _Copy] = {}
        self.bytes_written = 0
        # The prefixes of a node's earlier lives. The index of their copies may have gone with a reboot.
        self.resumed: set[str] = set()
        with contextlib.suppress(FileNotFoundError), index.open() as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # a full disk leaves half a line
                    _, prefix, inode, name = json.loads(line)
                    self._copies[prefix, inode] = _Copy(name)

    def copy(self, folders: dict[str, Path], flush: bool) -> bool:
        """One pass over each folder, to its prefix. False if a rewrite was put off. A file that fails stops no other."""
        self._notice_loss()
        whole, errors = True, []
        for prefix, folder in folders.items():
            for entry, relative in trim.files(str(folder)):
                try:
                    whole &= self._copy_file(prefix, entry, relative, flush)
                except OSError as error:
                    if os.path.exists(entry.path):  # noqa: PTH110
                        errors.append(error)
                    if len(errors) > 10:
                        raise
        if errors:
            raise errors[0]
        return whole

    def forget(self, prefix: str) -> None:
        """That folder is gone for good."""
        self._keep({key: copy for key, copy in self._copies.items() if key[0] != prefix})

    def delete_copied(self, prefix: str, folder: Path) -> None:
        """Bring the folder within its bounds, with files whose copy is whole."""

        def is_copied(found: os.stat_result) -> bool:
            copy = self._copies.get((prefix, found.st_ino))
            return found.st_size == 0 or (copy is not None and copy.size == found.st_size)

        if trim.delete_oldest(folder, is_copied):
            left = {entry.inode() for entry, _ in trim.files(str(folder))}
            self._keep(
                {key: copy for key, copy in self._copies.items() if key[0] != prefix or key[1] in left}
            )

    def delete_oldest_copies(self, prefix: str) -> None:
        """Bring the copies under it within their bounds. Those of files that are still here stay."""
        listing = sorted(self._destination.listing(prefix))
        count, size = len(listing), sum(size for _, size, _ in listing)
        growing = {copy.name for copy in self._copies.values()}
        for _, file_size, name in listing:
            if (count > trim.MOST_COPIED_FILES or size > trim.MOST_COPIED_BYTES) and name not in growing:
                self._destination.delete(name)
                count, size = count - 1, size - file_size

    def _keep(self, copies: dict[tuple[str, int], _Copy]) -> None:
        self._copies = copies
        lines = (json.dumps([FORMAT, *key, copy.name]) + "\n" for key, copy in self._copies.items())
        draft = self._index.with_suffix(".draft")
        draft.write_text("".join(lines))
        draft.replace(self._index)

    def _notice_loss(self) -> None:
        """A destination that has vanished must get the files that no longer change, too."""
        witness = next((copy for copy in self._copies.values() if copy.size > 0), None)
        if witness and self._destination.size(witness.name) is None:
            for copy in self._copies.values():
                copy.size = -1

    def _copy_file(self, prefix: str, entry: os.DirEntry[str], relative: str, flush: bool) -> bool:
        found = os.lstat(entry.path)
        copy = self._copies.get((prefix, found.st_ino))
        if found.st_size == 0 or (
            copy and (copy.size, copy.changed_ns) == (found.st_size, found.st_mtime_ns)
        ):
            return True
        with Path(entry.path).open("rb") as source:
            found = os.fstat(source.fileno())
            copy = self._copies.get((prefix, found.st_ino))
            if copy is None or not self._continues(copy, source, found.st_size):
                copy = self._begin(
                    prefix, f"{prefix}/{relative}", source, copy is None and prefix in self.resumed
                )
            cuts = found.st_size > trim.PART and os.access(entry.path, os.W_OK)
            end = max(trim.PART, copy.size) if cuts else found.st_size
            small = 0 < end - copy.size < REWRITE_GROWTH * copy.size
            if small and not (
                flush
                or cuts
                or self._destination.appends
                or time.monotonic() - copy.written_at > REWRITE_AFTER
            ):
                return False
            seam = os.pread(source.fileno(), min(SEAM, end), max(0, end - SEAM))
            if copy.size < end:
                copy.size = -1  # if the write fails half-way, only the destination knows
                self.bytes_written += self._destination.write(copy.name, source, end)
            copy.size, copy.changed_ns, copy.seam, copy.written_at = (
                end,
                found.st_mtime_ns,
                seam,
                time.monotonic(),
            )
            if cuts:
                trim.cut_beginning(entry.path, min(end, found.st_size - 1) // trim.PART * trim.PART)
                self._begin(prefix, f"{prefix}/{relative}", source, resumes=False)
        return self._copy_file(prefix, entry, relative, flush) if cuts else True

    def _continues(self, copy: _Copy, source: BinaryIO, size: int) -> bool:
        if copy.size < 0:
            copied = self._destination.size(copy.name) or 0
            copy.seam = self._destination.read(copy.name, max(0, copied - SEAM), copied) if copied else b""
            copy.size = copied
        return (
            size >= copy.size
            and os.pread(source.fileno(), len(copy.seam), copy.size - len(copy.seam)) == copy.seam
        )

    def _begin(self, prefix: str, name: str, source: BinaryIO, resumes: bool) -> _Copy:
        """With `resumes`, a copy that the destination has already is carried on, if it is of this file."""
        found = os.fstat(source.fileno())
        names = itertools.chain([name], (f"{name}~{number}" for number in itertools.count(2)))
        for copy in map(_Copy, names):
            if self._destination.size(copy.name) is None:
                copy.size = 0
                break
            if resumes and self._continues(copy, source, found.st_size):
                break
        with contextlib.suppress(OSError), self._index.open("a") as index:
            index.write(json.dumps([FORMAT, prefix, found.st_ino, copy.name]) + "\n")
        self._copies[prefix, found.st_ino] = copy
        return copy
