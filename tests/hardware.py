"""Stand-ins for GPUs and for RDMA ports, which tests and benchmarks can break."""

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


class FakePort:
    """A port under `folder`, which plays /sys/class."""

    def __init__(self, folder, device="mlx5_0", active=True):
        self.path = folder / "infiniband" / device / "ports" / "1"
        (self.path / "counters").mkdir(parents=True)
        (self.path / "rate").write_text("400 Gb/sec (4X NDR)\n")
        self.set(active, downs=255)

    def set(self, active, downs=None):
        (self.path / "state").write_text("4: ACTIVE\n" if active else "1: DOWN\n")
        (self.path / "phys_state").write_text("5: LinkUp\n" if active else "2: Polling\n")
        if downs is not None:
            (self.path / "counters" / "link_downed").write_text(f"{downs}\n")
