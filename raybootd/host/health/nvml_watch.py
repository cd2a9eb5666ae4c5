"""Listens to NVML: `python nvml_watch.py GPUS [PART...]`. It ends when standard input closes.

GPUS is the JSON list of the node's GPUs, or null for all. Each PART has been seen working: a GPU by its
index, or an NVLink as `GPU/LINK`.

It prints a line of JSON after an Xid, when a line comes on standard input, and otherwise every few seconds. That
holds its findings, each as `[severity, text, xid, once]`, and the parts that have been seen working.
"""

import contextlib
import ctypes
import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

POLL_PERIOD = 3.0
EVENT_WAIT = 0.5
# For errors that may pass, and for slowed clocks: in this many polls in a row.
PERSISTS = 3
Finding = tuple[str, str, int, bool]

_PROGRAMS = {8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 68, 69, 70, 71, 72, 80}
_HARDWARE = {46, 48, 54, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158}
_CONTAINED = 94
# Only the driver's cleaning up after another error.
_ECHO = 45
_SAID = {
    13: "ran a kernel that faulted",
    31: "was given a bad memory address",
    43: "stopped the program's work after a fault",
    48: "had a double-bit memory error",
    63: "has remapped a memory row",
    64: "could not remap a memory row",
    74: "had an NVLink error",
    79: "fell off the bus",
    92: "has many single-bit memory errors",
    94: "had a memory error, which it contained",
    95: "had a memory error that it could not contain",
    119: "has firmware that does not answer",
    120: "has firmware that failed",
}
_RECOVERY_ACTION = 230
_REMEDIES = {1: "a reset", 2: "a reboot", 3: "a drain of its links", 4: "a drain and a reset"}
# By the hardware, by heat, and by the power brake. The ordinary power cap is not among them.
_SLOWDOWNS = 0x8 | 0x40 | 0x80
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_WILL_NOT_TELL = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
)


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    """None if this GPU or driver will not tell."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _WILL_NOT_TELL:
            return None
        raise


def xid_finding(index: int, xid: int) -> Finding:
    """For a number that does not say whose fault it is, the driver's own verdict decides in the next poll."""
    severity = "fault" if xid in _HARDWARE else "program" if xid in _PROGRAMS else "warning"
    usual = {"fault": "had a hardware error", "program": "met an error of the program's"}.get(
        severity, "reported an error"
    )
    return (
        "contained" if xid == _CONTAINED else severity,
        f"GPU {index} {_SAID.get(xid, usual)} (Xid {xid})",
        xid,
        True,
    )


class Gpu:
    def __init__(self, index: int, parts: list[str]) -> None:
        self.index = index
        self.handle: Any = None
        self.were_up = {int(part.partition("/")[2]) for part in parts if part.startswith(f"{index}/")}
        self._links_surveyed = False
        # A GPU that fails from the start gets no benefit of the doubt.
        self._errors = PERSISTS - 1
        self._slowed = 0

    def is_among(self, listed: list[str] | None) -> bool:
        if listed is None or str(self.index) in listed:
            return True
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(self.index)
            if any(
                name.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(handle).startswith(name)
                for name in listed
            ):
                return True
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError):  # an empty slot
                    if (
                        pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
                        in listed
                    ):
                        return True
        return False

    def poll(self, count: int, events: Any) -> list[Finding]:
        try:
            if self.index >= count:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            if self.handle is None:
                self.handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, self.index)
                with contextlib.suppress(pynvml.NVMLError):
                    if self.handle and events:
                        pynvml.nvmlDeviceRegisterEvents(
                            self.handle, pynvml.nvmlEventTypeXidCriticalError, events
                        )
            found = list(self._troubles()) if self.handle else []
            self._errors = 0
        except pynvml.NVMLError as error:
            self._errors += 1
            lost = error.value in _LOST
            found = [
                (
                    "fault" if lost or self._errors >= PERSISTS else "warning",
                    "is lost" if lost else f"fails ({error})",
                )
            ]
        return [(severity, f"GPU {self.index} {text}", 0, False) for severity, text in found]

    def _troubles(self) -> Iterator[tuple[str, str]]:
        for action in _ask(pynvml.nvmlDeviceGetFieldValues, self.handle, [_RECOVERY_ACTION]) or ():
            if action.nvmlReturn in _LOST:
                raise pynvml.NVMLError(action.nvmlReturn)
            if action.nvmlReturn == pynvml.NVML_SUCCESS and action.value.uiVal:
                yield "fault", f"needs {_REMEDIES.get(action.value.uiVal, 'a recovery')}, says its driver"
        _, _, pending, failed = _ask(pynvml.nvmlDeviceGetRemappedRows, self.handle) or (0, 0, 0, 0)
        if failed:
            yield "fault", "has a memory row that it could not remap"
        elif pending:
            yield "warning", "has a memory row that waits for a reset to be remapped"
        links = self.were_up if self._links_surveyed else range(pynvml.NVML_NVLINK_MAX_LINKS)
        up = {link for link in links if _ask(pynvml.nvmlDeviceGetNvLinkState, self.handle, link)}
        self.were_up, self._links_surveyed = self.were_up | up, True
        if down := self.were_up - up:
            yield "fault", f"has lost NVLink {', '.join(map(str, sorted(down)))}"
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self.handle) or 0
        self._slowed = self._slowed + 1 if reasons & _SLOWDOWNS else 0
        if self._slowed >= PERSISTS:
            yield "warning", "is slowed down by heat or by its power supply"


def _is_asked(wait: float) -> bool:
    if not select.select([sys.stdin], [], [], wait)[0]:
        return False
    if not os.read(sys.stdin.fileno(), 4096):
        os._exit(0)
    return True


def _xids(gpus: list[Gpu], events: Any, wait: float) -> list[Finding]:
    """Those that come within that time, and all that are queued behind the first."""
    found: list[Finding] = []
    for _ in range(100):
        try:
            event = pynvml.nvmlEventSetWait_v2(events, int(wait * 1000))
        except pynvml.NVMLError as error:
            time.sleep(0 if error.value == pynvml.NVML_ERROR_TIMEOUT else wait)
            break
        wait, device = 0, ctypes.cast(event.device, ctypes.c_void_p).value
        for gpu in gpus:
            if ctypes.cast(gpu.handle, ctypes.c_void_p).value == device and event.eventData != _ECHO:
                found.append(xid_finding(gpu.index, event.eventData))
    return list(dict.fromkeys(found))


def _print(findings: list[Finding], gpus: list[Gpu]) -> None:
    links = [f"{gpu.index}/{link}" for gpu in gpus for link in gpu.were_up]
    print(json.dumps([findings, [str(gpu.index) for gpu in gpus] + links]), flush=True)


def main(listed: list[str] | None, parts: list[str]) -> None:
    while True:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
            every_gpu = (
                Gpu(index, parts) for index in sorted({*range(count), *map(int, filter(str.isdigit, parts))})
            )
            gpus = [gpu for gpu in every_gpu if gpu.is_among(listed)]
            break
        except pynvml.NVMLError as error:
            severity = "fault" if error.value in _LOST else "warning"
            failure = (severity, f"NVML does not start ({error})", 0, False)
            _print([] if error.value in _WILL_NOT_TELL else [failure], [])
            _is_asked(10 * POLL_PERIOD)
    events = None
    with contextlib.suppress(pynvml.NVMLError):
        events = pynvml.nvmlEventSetCreate()
    while True:
        with contextlib.suppress(pynvml.NVMLError):
            count = pynvml.nvmlDeviceGetCount()
        standing = [finding for gpu in gpus for finding in gpu.poll(count, events)]
        # An Xid that came meanwhile says more than its consequences, so it goes first.
        _print((_xids(gpus, events, 0) if events else []) + standing, gpus)
        due = time.monotonic() + POLL_PERIOD
        while time.monotonic() < due and not _is_asked(0 if events else EVENT_WAIT):
            # Said before the next poll, which may hang on that very GPU.
            if events and (xids := _xids(gpus, events, EVENT_WAIT)):
                _print(xids + standing, gpus)
                break


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
