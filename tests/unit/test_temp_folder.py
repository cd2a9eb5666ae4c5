"""Ray's temp folder has one path on every host, and two running nodes never share one."""

import os
import zlib

import pytest

from raybootd.host import folders


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_BASES", (str(tmp_path),))
    monkeypatch.setattr(folders, "_LONGEST_TEMP", 4096)

    class Host:
        temp = tmp_path / f"raybootd-{os.getuid()}"

        def node(self, name, cluster="train", rank=0):
            folders.create(tmp_path / "state", node := tmp_path / "state" / name / cluster / f"rank-{rank}")
            return node

        def start(self, node):
            """Its temp folder, and its keeper's lock."""
            keeper = folders.lock(node / "lock")
            return folders.claim_temp_folder(node, {}), keeper

    return Host()


def test_every_node_of_a_cluster_has_the_same_path_whatever_its_host_and_rank(host):
    first, keeper = host.start(host.node("gpu1"))
    os.close(keeper)
    assert host.start(node := host.node("gpu2", rank=1))[0] == first == folders.temp_folder(node, {})


def test_nodes_and_clusters_that_share_a_host_each_have_their_own(host):
    nodes = [host.node("gpu1"), host.node("gpu1", rank=1), host.node("gpu1", "other")]
    temps = [host.start(node)[0] for node in nodes]
    assert len(set(temps)) == 3
    assert [folders.temp_folder(node, {}) for node in nodes] == temps


def test_a_running_agents_folder_is_left_to_it_though_its_state_folder_has_gone(host):
    temp, _ = host.start(node := host.node("gpu1"))
    folders.lock(temp)
    (node / "lock").unlink()
    assert host.start(host.node("gpu1", rank=1))[0] != temp


def test_the_sessions_of_the_release_before_move_with_their_node_once_it_starts_again(host):
    node = host.node("gpu1")
    old = folders.temp_folder(node, {})
    assert old == host.temp / f"{zlib.crc32(os.fsencode(node)):08x}"
    (old / "session_2027").mkdir()
    (old / "session_latest").symlink_to(old / "session_2027")
    new, _ = host.start(node)
    assert [path.name for path in new.glob("session*")] == ["session_2027"]
    assert not old.exists()
