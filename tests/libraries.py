"""Installed libraries for the tests of warm starts."""

SLOW = """
import os, time
BEGAN, PID, VERSION, COPIED = time.time(), os.getpid(), {version!r}, os.environ.get("SLOW_SETTING")
os.environ["SLOW_WAS_HERE"] = "yes"
print("slow is imported", flush=True)
"""


def install(folder, name="slow", source=None, version="1"):
    """Returns the folder, for PYTHONPATH."""
    packages = folder / "site-packages"
    packages.mkdir(exist_ok=True)
    (packages / f"{name}.py").write_text(source or SLOW.format(version=version))
    return packages
