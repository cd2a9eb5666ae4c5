"""AMD GPUs, by their counts of uncorrectable errors."""

import re
from pathlib import Path

from raybootd.core.protocol.findings import HealthFinding
from raybootd.host import gpus
from raybootd.host.health.subject import Subject, read


class ErrorCounts:
    def __init__(self, devices: dict[int, Path]) -> None:
        self._devices = devices
        self._before: dict[Path, int] = {}

    def look(self) -> list[HealthFinding]:
        """Only a rise counts: the numbers go back to the last boot."""
        findings = []
        for index, device in self._devices.items():
            for file in sorted(device.glob("ras/*_err_count")):
                if not (found := re.search(r"^ue:\s*(\d+)", read(file), re.MULTILINE)):
                    continue
                if int(found[1]) > self._before.get(file, int(found[1])):
                    block = file.name.removesuffix("_err_count")
                    findings.append(
                        HealthFinding(
                            "fault", f"GPU {index} had an uncorrectable error in {block}", once=True
                        )
                    )
                self._before[file] = int(found[1])
        return findings


def make(subject: Subject) -> ErrorCounts | None:
    # ROCm numbers GPUs in the order of their PCI addresses, which the cards' own numbers need not follow.
    devices = sorted({ras.parent.resolve() for ras in subject.sysfs.glob("class/drm/card*/device/ras")})
    # Where that is set, the other variables count within it.
    rocm = {name: value for name, value in subject.environ.items() if name == "ROCR_VISIBLE_DEVICES"}
    listed = gpus.listed(rocm or subject.environ)
    by_number = listed is not None and all(name.isdigit() for name in listed)
    ours = {
        index: device for index, device in enumerate(devices) if not by_number or str(index) in (listed or ())
    }
    return ErrorCounts(ours) if ours and subject.uses_gpus else None
