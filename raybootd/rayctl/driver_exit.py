"""Under TLS, letting a process that has used Ray exit at once.

With its first TLS channel, the gRPC that is built into Ray registers a handler for the process's exit. That waits
two seconds for every channel to be closed, and then warns. Ray keeps some open for good, so the wait is always in
vain. It protects OpenSSL's own cleanup, which Ray's BoringSSL does not have, and later gRPCs have dropped it.

No setting turns it off. `os._exit` would also skip every other library's handlers, and with them a profiler's
report. So this makes that one function return at once, in this process's memory, as Python exits.
"""

import atexit
import contextlib
import functools
import mmap
import os
import struct
import sys
from pathlib import Path

_RETURN = {"x86_64": b"\xc3", "aarch64": b"\xc0\x03\x5f\xd6"}
# Of ELF: a section's type, place, size and linked section; and a symbol's name, type and address.
_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<IB3xQ8x")
_SYMBOL_TABLE, _FUNCTION = 2, 2


@functools.cache
def install() -> None:
    atexit.register(_skip_the_wait)


def _skip_the_wait() -> None:
    library = getattr(sys.modules.get("ray._raylet"), "__file__", None)
    # Where this fails, the process is two seconds late, and gRPC says so.
    with contextlib.suppress(OSError, KeyError, ValueError, struct.error):
        if library and (start := _loaded_at(library)) and (offset := find_wait(library)):
            with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), _RETURN[os.uname().machine], start + offset)


def _loaded_at(library: str) -> int | None:
    """None if the file has been replaced since it was loaded, for the kernel then calls it deleted."""
    path = os.fsencode(os.path.realpath(library))
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, offset, _, _, *name = line.split(maxsplit=5)
        if name == [path] and int(offset, 16) == 0:
            return int(span.partition(b"-")[0], 16)
    return None


def find_wait(library: str) -> int | None:
    """The function's address within the library. It is not exported, so `ctypes` cannot tell."""
    from raybootd.rayctl.internals import EXIT_WAIT

    with Path(library).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf:
        first, count = struct.unpack_from("<40xQ12xH", elf)
        sections = [_SECTION.unpack_from(elf, first + n * _SECTION.size) for n in range(count)]
        for _, start, size, link in (section for section in sections if section[0] == _SYMBOL_TABLE):
            _, names, length, _ = sections[link]
            wanted, at = set(), names
            while (at := elf.find(EXIT_WAIT.encode(), at + 1, names + length)) > 0:
                # The compiler has split off a part, whose name ends in .cold.
                if b"." not in elf[at : elf.find(b"\0", at)]:
                    wanted.add(at - names)
            for name, kind, address in _SYMBOL.iter_unpack(elf[start : start + size] if wanted else b""):
                if name in wanted and kind & 0xF == _FUNCTION:
                    return int(address)
    return None
