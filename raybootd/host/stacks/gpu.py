"""Whether each NVIDIA GPU works or only waits. A wedged GPU hangs whoever asks, so this file does so as a program."""

import contextlib
import json
import subprocess
import sys
import time
from typing import Literal, NamedTuple

LIMIT = 3.0
SAMPLES, PAUSE = 3, 0.15
# A kernel that waits for another rank keeps the GPU fully in use, but leaves its memory alone and draws little.
BUSY_PERCENT = 90
WORKING_POWER = 0.35
_HELD_BACK = {0x08: "by the hardware", 0x20: "by heat", 0x40: "by heat", 0x80: "by the power supply"}

State = Literal["idle", "waits", "works"]


class Gpu(NamedTuple):
    state: State
    # Why its clock is held down, in words; empty if it is not.
    throttled: str = ""


def state(busy_percent: int, memory_percent: int, share_of_power: float) -> State:
    if not busy_percent:
        return "idle"
    steady = busy_percent >= BUSY_PERCENT and not memory_percent and share_of_power < WORKING_POWER
    return "waits" if steady else "works"


class Gpus:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self) -> dict[int, Gpu]:
        """By their minor numbers. Empty if NVML does not tell. No second child is left to hang beside the first."""
        if self._child and self._child.poll() is None:
            return {}
        with contextlib.suppress(OSError, ValueError):
            argv = [sys.executable, "-P", __file__]
            self._child = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            try:
                output, _ = self._child.communicate(timeout=LIMIT)
            except subprocess.TimeoutExpired:
                self._child.kill()
                return {}
            return {int(minor): Gpu(*fields) for minor, fields in json.loads(output).items()}
        return {}


def _read() -> dict[int, Gpu]:
    import pynvml as nvml

    nvml.nvmlInit()
    states: dict[int, set[State]] = {}
    throttled: dict[int, str] = {}
    for sample in range(SAMPLES):
        time.sleep(PAUSE * bool(sample))
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                minor, use = nvml.nvmlDeviceGetMinorNumber(handle), nvml.nvmlDeviceGetUtilizationRates(handle)
                power = nvml.nvmlDeviceGetPowerUsage(handle) / nvml.nvmlDeviceGetEnforcedPowerLimit(handle)
                states.setdefault(minor, set()).add(state(use.gpu, use.memory, power))
                reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
                for bit in filter(reasons.__and__, _HELD_BACK):
                    clock = nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)
                    most = nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)
                    throttled[minor] = f"GPU {index} is held to {clock} of {most} MHz {_HELD_BACK[bit]}"
    return {
        minor: Gpu(seen.pop() if len(seen) == 1 else "works", throttled.get(minor, ""))
        for minor, seen in states.items()
    }


if __name__ == "__main__":
    print(json.dumps(_read()))
