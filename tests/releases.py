"""Earlier releases, taken from this repository's history, so that the tests can run them beside the present code."""

import compileall
import subprocess

from tests.conftest import lacking, need
from tests.hosts import ROOT

# Every release's commit. What any of them stored must open, and a cluster of the last must upgrade while it runs.
RELEASES = [
    "8e0f9bf",
    "0953089",
]


def unpack(commit, folder):
    """Put that release's package into `folder`. With the folder on PYTHONPATH, `raybootd` is that release."""
    need("git", "tar")
    archive = subprocess.run(["git", "archive", commit, "raybootd", "systemd"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        lacking(f"needs a clone whose history holds {commit}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder, quiet=2)
    return folder


class Installation:
    """One host's installed code, which a test can swap under running processes as `pip install` does."""

    def __init__(self, host, source):
        self._link = host.net.folder / f"code-{host.name}"
        self.env = {"PYTHONPATH": str(self._link)}
        self.install(source)

    def install(self, source):
        self._link.unlink(missing_ok=True)
        self._link.symlink_to(source)
