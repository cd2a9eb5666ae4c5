"""Earlier releases, taken from this repository's history, so that the tests can run them beside the present code."""

import compileall
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from tests.conftest import lacking, need
from tests.hosts import RAYBOOTD, ROOT

# Every release's commit. What any of them stored must open, and a cluster of the last must upgrade while it runs.
RELEASES = [
    "8e0f9bf",
    "0953089",
    "df390a3",
]


def unpack(commit, folder):
    """Put that release's source into `folder`."""
    need("git", "tar")
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        lacking(f"needs a clone whose history holds {commit}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def build(commit, folder):
    """Return a folder with the files that pip would install for that release, or for the checkout if it is None."""
    folder.mkdir()
    source = unpack(commit, folder / "source") if commit else ROOT
    hatchling = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(hatchling, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "files")
    compileall.compile_dir(folder / "files", quiet=2)
    return folder / "files"


class Installation:
    """One host's own virtual environment. It shares the dependencies, but has its own raybootd and raybootd.pth."""

    def __init__(self, host, files):
        folder = host.net.folder / f"venv-{host.name}"
        venv.create(folder, symlinks=True)
        self._packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        host.program = folder / "bin" / "raybootd"
        script = Path(RAYBOOTD).read_text().partition("\n")[2]
        host.program.write_text(f"#!{folder}/bin/python\n{script}")
        host.program.chmod(0o755)
        host.env = {"PATH": f"{folder}/bin{os.pathsep}{host.net.env['PATH']}"}
        self.install(files)

    def install(self, files):
        """Replace the files under the running processes, as `pip install` does."""
        shutil.rmtree(self._packages)
        shutil.copytree(files, self._packages)
        # Python does not read the .pth files of a folder that is added in this way.
        (self._packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
