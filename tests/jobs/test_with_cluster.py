"""Tests as a user of `raybootd.testing` writes them. They are run on a test host."""

import time

import psutil
import pytest
import ray

from raybootd import RaybootdError
from raybootd.testing import Cluster

QUICK = {"include_dashboard": False}


@ray.remote(num_cpus=0)
def where():
    return ray.get_runtime_context().get_node_id()


def test_nodes_faults_and_failover(raybootd_cluster):
    cluster = raybootd_cluster
    head = cluster.add_node(**QUICK)
    second = cluster.add_node(num_cpus=2, resources={"disk": 1}, labels={"zone": "b"}, wait=False, **QUICK)
    third = cluster.add_node(num_gpus=1, **QUICK)
    cluster.wait_for_nodes()
    assert (cluster.head_node, cluster.worker_nodes, cluster.list_all_nodes()) == (
        head,
        {second, third},
        [head, second, third],
    )

    ray.init(address=cluster.address)
    assert ray.cluster_resources().items() >= {"CPU": 4, "GPU": 1, "disk": 1}.items()
    on_second = where.options(label_selector={"zone": "b"})
    assert ray.get(on_second.remote()) == second.node_id

    unique_id = ray.remote(num_cpus=0, label_selector={"zone": "b"})(
        lambda: ray._private.worker.global_worker.node.unique_id
    )
    assert (ray.get(unique_id.remote()), cluster.remaining_processes_alive()) == (second.unique_id, True)
    listed = next(node for node in ray.nodes() if node["NodeID"] == second.node_id)
    assert (second.node_manager_port, second.raylet_socket_name) == (
        listed["NodeManagerPort"],
        listed["RayletSocketName"],
    )
    assert (head.is_head(), second.is_head(), second.address_info["gcs_address"]) == (
        True,
        False,
        cluster.address,
    )
    assert second.node_labels["zone"] == "b"
    assert {node["NodeID"] for node in cluster.global_state.node_table()} == {
        node.node_id for node in cluster.list_all_nodes()
    }
    assert len(second.get_gcs_client().get_all_node_info()) == 3
    with pytest.raises(RaybootdError, match=r"cannot start: .*(object_store_memory|object store)"):
        cluster.add_node(object_store_memory=1)

    second.freeze("raylet")
    waiting = where.options(resources={"disk": 1}).remote()
    with pytest.raises(ray.exceptions.GetTimeoutError):
        ray.get(waiting, timeout=1)
    second.thaw("raylet")
    assert ray.get(waiting) == (old := second.node_id)

    second.kill_raylet()
    assert ("raylet" in dict(second.dead_processes()), second.remaining_processes_alive()) == (True, True)
    cluster.wait_for_nodes()
    assert ray.get(on_second.remote()) == second.node_id != old
    ray.shutdown()

    cluster.remove_node(head, allow_graceful=False)
    assert head.live_processes() == []
    cluster.wait_for_nodes()
    assert cluster.head_node is second
    cluster.connect()
    assert sum(node["Alive"] for node in ray.nodes()) == 2
    cluster.remove_node(third)
    while sum(node["Alive"] for node in ray.nodes()) > 1:
        time.sleep(0.1)


def test_two_side_by_side():
    with (
        Cluster(initialize_head=True, head_node_args=QUICK) as one,
        Cluster(initialize_head=True, connect=True, head_node_args=QUICK | {"num_cpus": 3}) as two,
    ):
        assert one.address != two.address
        assert ray.cluster_resources()["CPU"] == 3
    assert psutil.Process().children(recursive=True) == []
