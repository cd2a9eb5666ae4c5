"""Copying logs that grow, rotate and shrink."""

import os
import shutil
import subprocess

import pytest

from raybootd.sidecars import log_job
from raybootd.sidecars.copier import Copier
from raybootd.sidecars.destination import connect
from raybootd.sidecars.log_job import Job
from raybootd.sidecars.log_sync import one_pass


class Rig:
    def __init__(self, folder, scheme):
        self.source, self.target = folder / "source", folder / "target"
        self.source.mkdir()
        self._new = lambda: Copier(connect(f"{scheme}{self.target}"), folder / "index")
        self.restart()

    def restart(self):
        self.copier = self._new()

    def log(self, name, text, mode="a"):
        with (self.source / name).open(mode) as file:
            file.write(text)

    def copied(self):
        self.copier.copy({"node": self.source}, flush=True)
        return {path.name: path.read_text() for path in (self.target / "node").iterdir()}


@pytest.fixture(params=["", "file://"])
def rig(tmp_path, request):
    return Rig(tmp_path, request.param)


def test_to_a_folder_only_new_bytes_are_written_also_after_a_restart(tmp_path):
    rig = Rig(tmp_path, "")
    rig.log("a", "x" * 1000)
    rig.copied()
    rig.restart()
    rig.log("a", "more")
    assert (rig.copied(), rig.copier.bytes_written) == ({"a": "x" * 1000 + "more"}, 4)


@pytest.mark.parametrize("restart", [False, True])
def test_rotation_loses_nothing(rig, restart):
    rig.log("a", "one ")
    rig.copied()
    rig.log("a", "two")
    (rig.source / "a").rename(rig.source / "a.1")
    rig.log("a", "three")
    if restart:
        rig.restart()
    assert rig.copied() == {"a": "one two", "a~2": "three"}


@pytest.mark.parametrize("again", ["new", "new, and longer than before"])
def test_truncation_overwrites_nothing(rig, again):
    rig.log("a", "the first")
    rig.copied()
    rig.log("a", again, "w")
    assert rig.copied() == {"a": "the first", "a~2": again}


def test_a_destination_that_vanished_or_refused_catches_up(rig):
    rig.log("a", "kept")
    rig.copied()
    shutil.rmtree(rig.target)
    rig.target.write_text("in the way")
    with pytest.raises(OSError):
        rig.copied()
    rig.target.unlink()
    assert rig.copied() == {"a": "kept"}


def test_linked_sessions_are_copied_once_and_pruned(tmp_path):
    temp, heads = tmp_path / "temp", tmp_path / "heads"
    temp.mkdir()
    for name in ("session_2a", "session_2b"):
        (heads / name / "logs").mkdir(parents=True)
        (heads / name / "logs" / "raylet.out").write_text(name)
        (temp / name).symlink_to(heads / name)
    (temp / "session_latest").symlink_to(heads / "session_2b")
    copier = Copier(connect(str(tmp_path / "target")), tmp_path / "index")
    for _ in range(2):
        one_pass(copier, Job("c", "n", str(tmp_path / "keeper"), str(temp)), flush=True)
    copies = sorted(file.read_text() for file in tmp_path.glob("target/c/n/*/*"))
    assert copies == ["session_2a", "session_2b"]
    assert [path.name for path in heads.iterdir()] == ["session_2b"]
    assert sorted(path.name for path in temp.iterdir()) == ["session_2b", "session_latest"]


def test_only_a_session_that_has_been_replaced_and_is_unused_is_over(tmp_path):
    old, new, link = (tmp_path / name for name in ("session_2026-01", "session_2026-02", "session_latest"))
    old.mkdir()
    assert log_job.over(tmp_path) == []  # Ray has not made the link yet
    link.symlink_to(old)
    for path in (old, link):
        os.utime(path, (1, 1), follow_symlinks=False)
    new.mkdir()
    assert log_job.over(tmp_path) == []  # nor has it moved it
    link.unlink()
    link.symlink_to(new)
    with subprocess.Popen(
        ["sh", "-c", "echo; read line", old], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as raylet:
        raylet.stdout.readline()
        assert log_job.over(tmp_path) == []
    assert log_job.over(tmp_path) == [old]
