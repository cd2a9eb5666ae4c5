"""Reads NVML and judges nothing: `python nvml_watch.py GPUS`. It ends when standard input closes.

GPUS is the JSON list of the node's GPUs, or null for all. It prints a `nvidia_findings.Reading` as a line of JSON
after an Xid, when a line comes on standard input, and otherwise every few seconds.
"""

import contextlib
import ctypes
import json
import os
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml

POLL_PERIOD = 3.0
EVENT_WAIT = 0.5
Fields = dict[str, Any]

_RECOVERY_ACTION = 230
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_WILL_NOT_TELL = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
)
_NO_DRIVER = (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    """None if this GPU or driver will not tell."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _WILL_NOT_TELL:
            return None
        raise


def fabric_of(handle: object) -> Any:
    """None for a GPU without NVSwitches, or from before Hopper. The second call is for drivers before 550."""
    for kind, call in (
        (pynvml.c_nvmlGpuFabricInfoV_t, pynvml.nvmlDeviceGetGpuFabricInfoV),
        (pynvml.c_nvmlGpuFabricInfo_t, pynvml.nvmlDeviceGetGpuFabricInfo),
    ):
        with contextlib.suppress(pynvml.NVMLError):
            call(handle, ctypes.byref(fabric := kind()))
            return fabric
    return None


def awaits_fabric(fabric: Any) -> bool:
    waits = (pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED, pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS)
    return fabric is not None and fabric.state in waits


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self.handle: Any = None
        # Kept, since a GPU that is lost no longer tells who it is.
        self._identity: Fields = {"index": index}
        self._links = list(range(pynvml.NVML_NVLINK_MAX_LINKS))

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

    def poll(self, events: Any) -> Fields:
        try:
            if self.handle is None:
                self._open(events)
            return self._identity | self._read()
        except pynvml.NVMLError as error:
            forbidden = error.value == pynvml.NVML_ERROR_NO_PERMISSION
            return self._identity | {
                "error": str(error),
                "lost": error.value in _LOST,
                "forbidden": forbidden,
            }

    def _open(self, events: Any) -> None:
        handle = pynvml.nvmlDeviceGetHandleByIndex(self.index)
        self._identity["uuid"] = _ask(pynvml.nvmlDeviceGetUUID, handle) or ""
        if pci := _ask(pynvml.nvmlDeviceGetPciInfo, handle):
            self._identity["address"] = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        self.handle = handle
        with contextlib.suppress(pynvml.NVMLError):
            if events:
                pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)

    def _read(self) -> Fields:
        action = None
        for field in _ask(pynvml.nvmlDeviceGetFieldValues, self.handle, [_RECOVERY_ACTION]) or ():
            if field.nvmlReturn in _LOST:
                raise pynvml.NVMLError(field.nvmlReturn)
            if field.nvmlReturn == pynvml.NVML_SUCCESS:
                action = field.value.uiVal
        _, _, pending, failed = _ask(pynvml.nvmlDeviceGetRemappedRows, self.handle) or (0, 0, 0, 0)
        links = {link: _ask(pynvml.nvmlDeviceGetNvLinkState, self.handle, link) for link in self._links}
        self._links = [link for link, state in links.items() if state is not None] or self._links
        fabric, fabric_error = fabric_of(self.handle), ""
        if fabric and fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
            is_well = fabric.status in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_SUPPORTED)
            fabric_error = "" if is_well else str(pynvml.NVMLError(fabric.status))
        energy = None
        with contextlib.suppress(pynvml.NVMLError):  # it only serves to tell a reset
            energy = pynvml.nvmlDeviceGetTotalEnergyConsumption(self.handle)
        return {
            "action": action,
            "row_pending": bool(pending),
            "row_failed": bool(failed),
            "links": [link for link, state in links.items() if state],
            "clock_events": _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self.handle) or 0,
            "awaits_fabric": awaits_fabric(fabric),
            "fabric_error": fabric_error,
            "energy": energy,
        }


def _is_asked(wait: float) -> bool:
    if not select.select([sys.stdin], [], [], wait)[0]:
        return False
    if not os.read(sys.stdin.fileno(), 4096):
        os._exit(0)
    return True


def _xids(gpus: list[Gpu], events: Any, wait: float) -> list[tuple[int, int]]:
    """Those that come within that time, and all that are queued behind the first, each with its GPU's index."""
    found = []
    for _ in range(100):
        try:
            event = pynvml.nvmlEventSetWait_v2(events, int(wait * 1000))
        except pynvml.NVMLError as error:
            time.sleep(0 if error.value == pynvml.NVML_ERROR_TIMEOUT else wait)
            break
        wait, device = 0, ctypes.cast(event.device, ctypes.c_void_p).value
        for gpu in gpus:
            if ctypes.cast(gpu.handle, ctypes.c_void_p).value == device:
                found.append((gpu.index, event.eventData))
    return list(dict.fromkeys(found))


def _print(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _library_file() -> Path | None:
    mapped = (line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return next((Path(file) for file in mapped if "libnvidia-ml" in file), None)


def main(listed: list[str] | None) -> None:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        _print(error=str(error), lost=error.value in _LOST, no_driver=error.value in _NO_DRIVER, last=True)
        return
    gpus = [gpu for gpu in map(Gpu, range(count)) if gpu.is_among(listed)]
    events, library = None, _library_file()
    with contextlib.suppress(pynvml.NVMLError):
        events = pynvml.nvmlEventSetCreate()
    while True:
        # Only a new process sees GPUs that have come or gone, or a library that no longer fits the loaded driver.
        is_outdated = bool(library and not library.exists())
        with contextlib.suppress(pynvml.NVMLError):
            is_outdated |= pynvml.nvmlDeviceGetCount() != count
        polled = [gpu.poll(events) for gpu in gpus]
        _print(gpus=polled, xids=_xids(gpus, events, 0) if events else [], last=is_outdated)
        if is_outdated:
            return
        due = time.monotonic() + POLL_PERIOD
        while time.monotonic() < due and not _is_asked(0 if events else EVENT_WAIT):
            # Said before the next poll, which may hang on that very GPU.
            if events and (xids := _xids(gpus, events, EVENT_WAIT)):
                _print(gpus=polled, xids=xids)
                break


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
