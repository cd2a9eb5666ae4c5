"""Stand-ins for GPUs and for RDMA ports, which tests and benchmarks can break."""

import fcntl
import os
import subprocess

from tests.hosts import ROOT


class FakeGpus:
    """`env` has the variables under which a process sees them, through the real nvidia-ml-py. See fake_nvml.c."""

    def __init__(self, folder, name="host", count=8, clique=None):
        library, self.faults = folder / "libnvidia-ml.so.1", folder / f"gpus-of-{name}"
        if not library.exists():
            subprocess.run(
                ["gcc", "-shared", "-fPIC", "-o", library, ROOT / "tests" / "fake_nvml.c"], check=True
            )
        self.faults.mkdir(exist_ok=True)
        self.env = {
            "LD_LIBRARY_PATH": str(folder),
            "FAKE_GPUS": str(count),
            "FAKE_GPU_FAULTS": str(self.faults),
        }
        self.env |= {"FAKE_GPU_HOLDER": str(folder / "holder")} | (
            {"FAKE_GPU_CLIQUE": str(clique)} if clique else {}
        )

    def xid(self, index, number):
        with (self.faults / "xids").open("a") as file:
            file.write(f"{index} {number}\n")

    def fail(self, how, index=0):
        (self.faults / how).write_text(str(index))

    def mend(self, how):
        (self.faults / how).unlink()

    def reset(self):
        """As `nvidia-smi -r`, it is refused while a process has NVML open. Says whether it was done."""
        folder, count = os.open(self.faults, os.O_RDONLY), self.faults / "resets"
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            count.write_text(str(int(count.read_text()) + 1 if count.exists() else 1))
            for how in ("reset", "action", "pending"):
                (self.faults / how).unlink(missing_ok=True)
        except BlockingIOError:
            return False
        finally:
            os.close(folder)
        return True


class FakePort:
    """A port under `folder`, which plays /sys/class."""

    def __init__(self, folder, device="mlx5_0", active=True, layer="InfiniBand", rate=400):
        self.path = folder / "infiniband" / device / "ports" / "1"
        (self.path / "counters").mkdir(parents=True)
        (self.path / "rate").write_text(f"{rate} Gb/sec (4X NDR)\n")
        (self.path / "link_layer").write_text(f"{layer}\n")
        self.set(active, downs=255)

    def set(self, active, downs=None):
        (self.path / "state").write_text("4: ACTIVE\n" if active else "1: DOWN\n")
        (self.path / "phys_state").write_text("5: LinkUp\n" if active else "2: Polling\n")
        if downs is not None:
            (self.path / "counters" / "link_downed").write_text(f"{downs}\n")
