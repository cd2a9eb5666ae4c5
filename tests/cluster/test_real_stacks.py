"""Ray's own tools and libraries, and verl, on a cluster of three hosts."""

import json
import os

import pytest

from tests.conftest import lacking, need_module, open_net
from tests.hosts import JOBS, NO_DASHBOARD, RAYBOOTD, ROOT, SMALL, until

EXAMPLES = ROOT / "examples"
VERL = ROOT / ".tools" / "verl"


class TestAStandingCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def net():
        with open_net(3) as net:
            net.scratch = net.folder / "a/scratch/folder/whose/path/is/too/long/for/a/socket"
            net.agents = [
                host.start(
                    *(RAYBOOTD, "serve", *net.peers, "--retries", "1"),
                    *("--ray-args", "--num-cpus 1 --object-store-memory 200000000 --redis-shard-ports 7000"),
                    env={
                        "RAY_TMPDIR": str(net.scratch),
                        "RAY_REDIS_ADDRESS": "elsewhere:6379",
                        "RAYBOOTD_GRASE": "1s",
                    },
                )
                for host in net
            ]
            net[0].raybootd("wait")
            yield net

    def test_a_long_ray_tmpdir_is_obeyed_and_what_is_not_is_said(self, net):
        assert len(list(net.scratch.glob("*/*/session_2*/logs/raylet.out"))) == 3
        for words in (
            "RAY_REDIS_ADDRESS is ignored",
            "--retries has no effect",
            "did you mean RAYBOOTD_GRACE?",
        ):
            assert words in net.agents[1].err

    def test_a_worker_keeps_its_nodes_variables_and_its_child_joins_this_cluster(self, net):
        line = ("exec", "--", "python", JOBS / "forwarding.py")
        ours = {"CUDA_VISIBLE_DEVICES": "5", "SLURM_PROCID": "0", "no_proxy": "the head's"}
        env, nodes = json.loads(net[0].raybootd(*line, env=ours).stdout)
        assert (env["VLLM_HOST_IP"], env["MINE"], env["no_proxy"], nodes) == (
            "10.77.0.11",
            "kept",
            "changed",
            "3",
        )
        assert env["RAYBOOTD_OWNER"].startswith("ray:/tmp/raybootd-0/node1/")
        assert not (env.get("CUDA_VISIBLE_DEVICES") or "SLURM_PROCID" in env)

    def test_rays_commands_work_on_a_worker(self, net):
        listed = net[2].raybootd("exec", "--", "ray", "list", "nodes", "--format", "json").stdout
        assert len(json.loads(listed)) == 3

    def test_data(self, net):
        need_module("pyarrow")
        assert "sum: 332833500" in net[1].raybootd("exec", "--", "python", EXAMPLES / "data.py").stdout

    @pytest.mark.long
    def test_serve(self, net):
        deploy = f"cd {EXAMPLES}; {RAYBOOTD} exec -- serve run --non-blocking --working-dir . serve_app:app"
        net[1].sh(deploy)
        assert "RUNNING: 3" in net[2].raybootd("exec", "--", "serve", "status").stdout
        assert until(lambda: net[2].get("/", "http://127.0.0.1:8000")[1]).startswith("hello from node")


@pytest.mark.long
def test_train_and_its_checkpoints_across_hosts_encrypted_with_no_flag_but_the_peers(hosts):
    need_module("torch")
    net = hosts(3)
    script = net.folder / "train.py"
    script.write_text((EXAMPLES / "train.py").read_text() + "print('TLS:', os.environ['RAY_USE_TLS'])\n")
    runs = [
        host.start(RAYBOOTD, "run", *net.peers, "--", "python", script, net.folder / "runs") for host in net
    ]
    assert [run.wait(300) for run in runs] == [0, 0, 0]
    assert "'began at': 0" in runs[0].out.partition("trained:")[2]
    assert len(list(net.folder.glob("runs/example/checkpoint_*/state.pt"))) == 1
    assert "TLS: 1" in runs[0].out


def test_verls_worker_group_forms_across_hosts(hosts):
    if not VERL.exists():
        lacking("needs `make verl`")
    net = hosts(2)
    env = {"PYTHONPATH": os.pathsep.join([str(VERL), net.env.get("PYTHONPATH", "")]), "HF_HUB_OFFLINE": "1"}
    runs = net.everywhere("run", *NO_DASHBOARD, "--", "python", JOBS / "verl_start.py", env=env)
    assert [run.wait(250) for run in runs] == [0, 0]
    assert json.loads(runs[0].out.splitlines()[-1]) == [["node0", 3], ["node1", 3]]


def test_a_run_stays_for_a_submitted_job_and_fails_with_it_though_the_dashboard_failed_at_first(hosts):
    (host,) = net = hosts(1)
    once = f"import os, sys\nflag = '{net.folder}/failed'\n"
    once += "if any(word.endswith('/dashboard.py') for word in sys.orig_argv):\n"
    once += "    if not os.path.exists(flag):\n        open(flag, 'w').close()\n        os._exit(1)\n"
    (net.folder / "sitecustomize.py").write_text(once)
    job = f"serve status && ray job submit --no-wait -- sh -c 'sleep 8; touch {net.folder}/ran; exit 3'"
    env = {"PYTHONPATH": f"{net.folder}:{net.env.get('PYTHONPATH', '')}"}
    run = host.start(RAYBOOTD, "run", *SMALL, "--", "sh", "-c", job, env=env)
    assert (run.wait(200), (net.folder / "ran").exists()) == (3, True)
    assert "the dashboard exited with code 1; starting it again" in run.err
    assert run.last_line.startswith("raybootd: node0: the submitted job raysubmit_")


def test_a_direct_cable_and_vllms_address(hosts):
    """Ray takes the address that vLLM was given where the peer reaches it, and says so where it does not."""
    net = hosts(2)
    for host in net:
        host.sh(f"ip -4 addr flush dev eth0; ip addr add 169.254.77.1{host.index}/24 dev eth0")
    net[0].sh("ip addr add 169.254.77.99/24 dev eth0")
    net[1].sh("ip link add docker0 type bridge; ip addr add 10.78.0.1/24 dev docker0; ip link set docker0 up")
    line = (
        "--peers",
        "169.254.77.10,169.254.77.11",
        *SMALL,
        *NO_DASHBOARD,
        "--",
        "python",
        JOBS / "everywhere.py",
    )
    wishes = ("169.254.77.99", "10.78.0.1")
    runs = [host.start(RAYBOOTD, "run", *line, env={"VLLM_HOST_IP": wishes[host.index]}) for host in net]
    assert [run.wait() for run in runs] == [0, 0]
    nodes = json.loads(runs[0].out)["nodes"]
    assert [nodes[host.name]["NodeManagerAddress"] for host in net] == ["169.254.77.99", "169.254.77.11"]
    assert "VLLM_HOST_IP is 10.78.0.1, but Ray has 169.254.77.11" in runs[1].err


def test_when_ray_cannot_start_under_a_low_limit_the_last_line_names_it(hosts):
    """Root is exempt from the limit, so Ray is killed here in its place."""
    (host,) = hosts(1)
    run = host.start(
        "prlimit",
        "--nproc=60" if os.geteuid() == 0 else "--nproc=1000",
        RAYBOOTD,
        "run",
        *SMALL,
        *NO_DASHBOARD,
        "--node-restarts",
        "0",
        "--",
        "sleep",
        "99",
    )
    run.says("starting the command")
    host.kill("raylet")
    assert (run.wait(), "the limit on processes and threads is" in run.last_line) == (69, True)
