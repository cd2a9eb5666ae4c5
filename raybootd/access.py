"""Finding an agent to ask: on this host through the state folder, from elsewhere through --peers."""

import os
import socket
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from raybootd.config import contact, secret
from raybootd.config.load import Flags, load
from raybootd.config.plan import Plan
from raybootd.config.secret import Keys
from raybootd.config.settings import Settings
from raybootd.core.messages import Answer, Order
from raybootd.errors import RaybootdError, UsageError
from raybootd.host import folders
from raybootd.keeper.tree import OWNER
from raybootd.net import blocking
from raybootd.net.signing import Foreign, Signer, Unreachable

ORDER_TIMEOUT = 30.0
MOST_TRIED = 5
T = TypeVar("T")


class Cluster(NamedTuple):
    name: str
    keys: Keys
    # Agents to try, in order.
    endpoints: list[tuple[str, int]]
    # The state folders of its nodes on this host; empty from elsewhere.
    folders: list[Path]

    def ask(self, route: str, kind: type[T], **arguments: Any) -> T:
        problems: list[RaybootdError] = []
        order = Order(remote=not self.folders, **arguments)
        for host, port in self.endpoints:
            try:
                return blocking.call(
                    Signer(self.keys.signing, self.name),
                    host,
                    port,
                    f"/v1/{route}",
                    order,
                    kind,
                    ORDER_TIMEOUT,
                )
            except (Unreachable, Foreign) as error:
                problems.append(error)
        raise next((error for error in problems if isinstance(error, Foreign)), problems[0])

    def variables(self) -> dict[str, str]:
        """The cluster's address and token, for Ray."""
        token = {"RAY_AUTH_TOKEN": self.keys.ray_token} if self.keys.ray_token else {}
        return self.ask("env", Answer).env | token

    def driver_env(self) -> dict[str, str]:
        """This process's environment, made fit for a driver on the cluster."""
        from raybootd.rayctl.environment import inherited
        from raybootd.rayctl.node_variables import marked

        base = inherited(os.environ)
        own_choice = {name: base[name] for name in ("GLOO_SOCKET_IFNAME", "VLLM_HOST_IP") if name in base}
        return marked(base | self.variables() | own_choice)


def settings_of(flags: Flags) -> Settings:
    """A config file that is being edited must not lock its admin out of the cluster that runs."""
    try:
        return load(flags, os.environ)[0]
    except UsageError:
        if "config" in flags:
            raise
        return load({**flags, "config": os.devnull}, os.environ)[0]


def local_nodes(flags: Flags, settings: Settings) -> list[Path]:
    """The state folders on this host of the cluster that was named, else of all."""
    named = settings.cluster if "cluster" in flags or "RAYBOOTD_CLUSTER" in os.environ else None
    roots = folders.state_roots(
        settings.state_dir, os.environ, exclusive="state_dir" in flags or "RAYBOOTD_STATE_DIR" in os.environ
    )
    return [node for root in roots for node in folders.node_folders(root, named)]


def find(flags: Flags) -> Cluster:
    settings = settings_of(flags)
    if "peers" not in flags and (found := _on_this_host(flags, settings)):
        return found
    if (
        "peers" not in flags
        and folders.SERVICE_STATE.is_dir()
        and not os.access(folders.SERVICE_STATE, os.X_OK)
    ):
        group = folders.SERVICE_STATE.group()
        raise Foreign(f"only root and members of the group {group} may use this host's raybootd service")
    if not settings.peers:
        which = f" of the cluster {settings.cluster!r}" if settings.cluster else ""
        raise Unreachable(f"no agent{which} runs on {socket.gethostname()}; from another host, give --peers")
    plan = Plan("serve", settings)
    endpoints = [
        (peer.host, port)
        for n in range(len(plan.ports))
        for peer in plan.peers[:MOST_TRIED]
        for port in ([peer.port] * (n == 0) if peer.port else [plan.ports[n]])
    ]
    return Cluster(plan.cluster, _keys(plan, flags), endpoints, [])


def _keys(plan: Plan, flags: Flags) -> Keys:
    if plan.settings.insecure:
        return Keys()
    try:
        return Keys.derive(
            secret.given(plan.settings, os.environ) or secret.read(secret.default_file(os.environ)),
            plan.cluster,
        )
    except UsageError:
        if "peers" in flags:
            raise
        raise Unreachable(f"no agent runs on {socket.gethostname()}") from None


def _on_this_host(flags: Flags, settings: Settings) -> Cluster | None:
    nodes = local_nodes(flags, settings)
    # A command that raybootd started means the cluster that started it.
    own = Path(os.environ.get(OWNER, "").partition(":")[2] or os.devnull)
    if not flags and (own / contact.FILE).exists():
        nodes = [own]
    contacts = {node: found for node in nodes if (found := _read_contact(node))}
    if "port" in flags:
        contacts = {node: found for node, found in contacts.items() if found.port == settings.port}
    if job := os.environ.get("SLURM_JOB_ID"):
        # A job that shares its host must never take another job's cluster for its own.
        ours = {node: found for node, found in contacts.items() if found.slurm_job == job}
        contacts = ours or {
            n: found for n, found in contacts.items() if not found.slurm_job or "cluster" in flags
        }
    names = sorted({found.cluster for found in contacts.values()})
    if len(names) > 1:
        raise UsageError(f"several clusters run on this host ({', '.join(names)}); say which with --cluster")
    if not names:
        return None
    first = next(iter(contacts.values()))
    return Cluster(
        first.cluster, first.keys, [(found.host, found.port) for found in contacts.values()], list(contacts)
    )


def _read_contact(node: Path) -> contact.Contact | None:
    try:
        return (
            msgspec.json.decode((node / contact.FILE).read_bytes(), type=contact.Contact)
            if folders.in_use(node)
            else None
        )
    except (OSError, msgspec.DecodeError):
        return None
