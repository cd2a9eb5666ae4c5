"""Logs stay within their bounds, and nothing goes before it is copied. The bounds are scaled down here."""

import os
import subprocess
import sys

import pytest

from raybootd.host import journals
from raybootd.sidecars import log_sync, trim
from raybootd.sidecars.copier import Copier
from raybootd.sidecars.destination import connect
from raybootd.sidecars.log_job import Job

PART = 1 << 16
COUNT = "import os\nfor n in range(300_000): os.write(1, b'%d\\n' % n)"


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    for name, value in {"PART": PART, "MOST_FILES": 5, "MOST_COPIED_FILES": 5, "QUIET_FOR": -1}.items():
        monkeypatch.setattr(trim, name, value)


@pytest.fixture
def logs(tmp_path):
    (folder := tmp_path / "logs" / "life9").mkdir(parents=True)
    return folder


def parts(folder, name):
    return b"".join(
        file.read_bytes() for file in sorted(folder.glob(f"{name}*"), key=lambda f: (len(f.name), f.name))
    )


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_growing_file_is_cut_and_its_copies_join_up_to_all_of_it(tmp_path, logs, scheme):
    copier = Copier(connect(f"{scheme}{tmp_path}/copies"), tmp_path / "index")
    with (logs / "chatty.log").open("ab", buffering=0) as file:
        for round_ in range(40):
            file.write(b"".join(b"%d %d\n" % (round_, n) for n in range(round_ * 700)))
            copier.copy({"node": logs}, flush=True)
            assert os.fstat(file.fileno()).st_size <= PART
    whole = b"".join(b"%d %d\n" % (round_, n) for round_ in range(40) for n in range(round_ * 700))
    assert parts(tmp_path / "copies" / "node", "chatty.log") == whole


def test_a_writer_at_full_speed_loses_no_line(tmp_path, logs):
    kind = subprocess.run(["stat", "-fc%T", logs], capture_output=True, text=True).stdout.strip()
    if kind not in ("ext2/ext3", "xfs"):
        pytest.skip(f"only ext4 and XFS can cut a file in one step, and this is {kind}")
    copier = Copier(connect(f"{tmp_path}/copies"), tmp_path / "index")
    with (
        (logs / "fast.log").open("ab") as file,
        subprocess.Popen([sys.executable, "-c", COUNT], stdout=file) as writer,
    ):
        while writer.poll() is None:
            copier.copy({"node": logs}, flush=False)
    copier.copy({"node": logs}, flush=True)
    assert parts(tmp_path / "copies" / "node", "fast.log").split() == [b"%d" % n for n in range(300_000)]


def test_while_the_destination_is_down_nothing_is_cut_or_deleted(tmp_path, logs):
    (tmp_path / "copies").touch()
    for number in range(9):
        (logs / f"{number}.log").write_bytes(b"x" * 2 * PART)
    copier = Copier(connect(f"{tmp_path}/copies"), tmp_path / "index")
    with pytest.raises(NotADirectoryError):
        copier.copy({"node": logs}, flush=True)
    copier.delete_copied("node", logs)
    assert [file.stat().st_size for file in logs.iterdir()] == [2 * PART] * 9


def test_the_oldest_files_go_unless_they_are_open_and_so_do_the_oldest_copies(tmp_path, logs):
    copier = Copier(connect(f"{tmp_path}/copies"), tmp_path / "index")
    for number in range(9):
        (logs / f"{number}.log").write_text("words")
        os.utime(logs / f"{number}.log", (number, number))
    copier.copy({"node/life9": logs}, flush=True)
    with (logs / "0.log").open():
        copier.delete_copied("node/life9", logs)
    left = ["0.log", "5.log", "6.log", "7.log", "8.log"]
    assert (sorted(os.listdir(logs)), len(os.listdir(tmp_path / "copies/node/life9"))) == (left, 9)  # noqa: PTH208
    copier.delete_oldest_copies("node")
    assert sorted(file.name for file in (tmp_path / "copies/node/life9").iterdir()) == left


def test_without_copies_a_file_keeps_its_last_part_and_the_journal_its_last_files(logs, monkeypatch):
    monkeypatch.setattr(journals, "FILE_BYTES", 100)
    (logs / "big.log").write_bytes(data := os.urandom(3 * PART + 10))
    for number in range(100):
        journals.append(logs, b"line %03d of the journal\n" % number)
    monkeypatch.setattr(trim, "MOST_FILES", 1000)
    trim.without_copies(logs, [])
    assert (logs / "big.log.1").read_bytes() + (logs / "big.log").read_bytes() == data[2 * PART :]
    assert len(list(logs.glob(journals.PATTERN))) == journals.KEPT_FILES + 1
    assert (logs / journals.FILE).read_bytes().endswith(b"line 099 of the journal\n")


def test_earlier_lives_are_copied_to_their_end_once_before_the_oldest_are_deleted(tmp_path, logs):
    for number in range(9):
        (life := logs.with_name(f"life{number}")).mkdir()
        (life / "ray.log").write_text("copied, and not copied")
    (copy := tmp_path / "copies/default/node/life0/ray.log").parent.mkdir(parents=True)
    copy.write_text("copied,")
    for _ in range(2):
        copier = Copier(connect(f"{tmp_path}/copies"), tmp_path / "index")
        log_sync.finish_earlier_lives(copier, Job("default", "node", str(logs), str(tmp_path), standing=True))
    assert [file.read_text() for file in (tmp_path / "copies").rglob("ray.log*")] == [
        "copied, and not copied"
    ] * 9
    assert len(list(logs.parent.iterdir())) == trim.KEPT_LIVES + 1
