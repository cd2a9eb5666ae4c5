"""Knowing a GPU again. Its index will not do: when one is gone, those behind it move up."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from raybootd.core.protocol.findings import HealthFinding


class Boot(Struct, frozen=True):
    kernel: str
    # When process 1 began, which in a container is not when the kernel did.
    init: str

    @classmethod
    def present(cls) -> "Boot":
        kernel = init = ""
        with contextlib.suppress(OSError, IndexError):  # /proc may hide other users' processes
            kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            init = Path("/proc/1/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return cls(kernel, init)


class OwedReset(Struct, frozen=True):
    """Xids that ask for a reset, and what will show that there was one."""

    xids: tuple[int, ...]
    boot: Boot
    energy: int = 0
    # The driver has since said that the GPU is lost, or needs a reset.
    was_stopped: bool = False


class KnownGpu(Struct, frozen=True, omit_defaults=True):
    index: int
    uuid: str = ""
    # On the PCI bus.
    address: str = ""
    # The NVLinks that have been up.
    links: frozenset[int] = frozenset()
    owed: OwedReset | None = None
    # The node has since been given other GPUs, and this one need not be among them.
    optional: bool = False


def recognise(
    known: Sequence[KnownGpu], present: Sequence[KnownGpu]
) -> tuple[list[KnownGpu], list[KnownGpu]]:
    """Each present GPU with what is known of it, and the known ones that are gone.

    A new GPU takes the place of an old one, as after an exchange, or in a virtual machine that has moved.
    """
    left, result = list(known), dict[int, KnownGpu]()
    for by in ("uuid", "address", "index", ""):
        for gpu in present:
            if gpu.index in result or (by in ("uuid", "address") and not getattr(gpu, by)):
                continue
            alike = (old for old in left if not by or getattr(old, by) == getattr(gpu, by))
            if old := next((old for old in alike if by == "uuid" or not old.optional), None):
                left.remove(old)
                is_another = bool(old.uuid and gpu.uuid and old.uuid != gpu.uuid)
                result[gpu.index] = replace(
                    gpu if is_another else old,
                    index=gpu.index,
                    uuid=gpu.uuid or old.uuid,
                    address=gpu.address or old.address,
                    optional=False,
                )
    return [result.get(gpu.index, gpu) for gpu in present], [old for old in left if not old.optional]


def gone_finding(gpu: KnownGpu) -> HealthFinding:
    which = " at ".join(filter(None, (gpu.uuid, gpu.address and f"PCI address {gpu.address}")))
    return HealthFinding("fault", f"GPU {gpu.index} is lost" + f": {which} is gone" * bool(which), fatal=True)
