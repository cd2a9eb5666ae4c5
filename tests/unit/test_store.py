"""The head store's fencing, which needs no file locks."""

from pathlib import Path

import pytest

from raybootd.errors import RaybootdError, UsageError
from raybootd.rayctl import store as module
from raybootd.rayctl.store import Store, Superseded


@pytest.fixture
def store(tmp_path):
    store = Store(str(tmp_path), "main", "2.61.0")
    store.first = store.prepare("s", 1)
    for name, text in {"CURRENT": "MANIFEST-1\n", "MANIFEST-1": "m", "1.log": "old", "LOCK": ""}.items():
        (store.first / name).write_text(text)
    store.mark_opened("s", 1)
    return store


def test_each_epoch_has_its_own_copy_and_the_old_head_finds_out(store):
    second = store.prepare("s", 2)
    (store.first / "1.log").write_text("written by a head that is cut off")
    assert ((second / "1.log").read_text(), (second / "LOCK").exists()) == ("old", False)
    for attempt in (store.check_current, store.prepare):
        with pytest.raises(Superseded):
            attempt("s", 1)


def test_a_copy_that_gcs_never_opened_is_not_copied_on(store):
    (store.prepare("s", 2) / "1.log").write_text("half")
    assert (store.prepare("s", 3) / "1.log").read_text() == "old"
    with pytest.raises(Superseded):
        store.mark_opened("s", 2)


def test_a_copy_that_a_compaction_overlapped_is_taken_again(store, monkeypatch):
    def compact_once(path):
        if (store.first / "1.log").exists():
            (store.first / "1.log").rename(store.first / "2.sst")

    monkeypatch.setattr(module, "sync", compact_once)
    assert {path.name for path in store.prepare("s", 2).iterdir()} == {"CURRENT", "MANIFEST-1", "2.sst"}


def test_a_copy_that_was_given_up_for_lost_cannot_harm_what_gcs_has_opened_since(store, monkeypatch):
    def meanwhile(path):
        monkeypatch.undo()
        (store.prepare("s", 2) / "1.log").write_text("written by the new GCS")

    monkeypatch.setattr(module, "sync", meanwhile)
    with pytest.raises(RaybootdError):
        store.prepare("s", 2)
    assert (store.prepare("s", 2) / "1.log").read_text() == "written by the new GCS"


def test_a_cluster_that_has_stopped_may_move_to_other_hosts(store, monkeypatch):
    monkeypatch.setattr(module, "LIVENESS_WAIT", 0.2)
    Store(str(store.root), "main", "2.61.0", ("old1", "old2")).stay_current("s", 1)
    moved = Store(str(store.root), "main", "2.61.0", ("new1", "new2"))
    assert (moved.prepare("s", 2) / "1.log").read_text() == "old"


def test_a_full_disk_is_named_and_harms_nothing(store, monkeypatch):
    monkeypatch.setattr(module.shutil, "copyfile", lambda *_: Path("/dev/full").write_text("x"))
    with pytest.raises(RaybootdError, match="No space left"):
        store.prepare("s", 2)
    assert (store.first / "1.log").read_text() == "old"


@pytest.mark.parametrize(
    ("cluster", "ray", "words"),
    [("other", "2.61.0", "cluster main, not other"), ("main", "2.62.0", "Ray 2.61.0, not 2.62.0")],
)
def test_anothers_store_is_refused(store, cluster, ray, words):
    with pytest.raises(UsageError, match=words):
        Store(str(store.root), cluster, ray).prepare("s", 2)
    assert not (store.root / "s" / "epoch-2").exists()
