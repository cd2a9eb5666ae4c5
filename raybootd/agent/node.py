"""What the agent's loops share: who this node is, its place, and the state of its Ray."""

import os
import signal
import socket
import time
from collections import Counter
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from raybootd.agent.journal import Journal
from raybootd.agent.keeper_link import KeeperLink
from raybootd.config.plan import Plan
from raybootd.config.secret import Keys
from raybootd.core.hostlist import join_port
from raybootd.core.messages import Assignment, Fault, Outcome, Phase, Report
from raybootd.errors import UNAVAILABLE
from raybootd.host import addresses, folders
from raybootd.net import relay
from raybootd.rayctl import environment

KEPT_FAULTS = 8


class Life(Struct, frozen=True):
    """Fixed for as long as the keeper lives."""

    incarnation: str
    started: float


class RayState(Struct, frozen=True):
    phase: Phase = "waiting"
    node_id: str = ""
    raylet_port: int = 0
    metrics_port: int = 0


class Node:
    """A loop that changes any of this calls `changed()`."""

    def __init__(self, plan: Plan, keeper: KeeperLink) -> None:
        self.plan = plan
        self.keeper = keeper
        self.changed = keeper.changed
        life = keeper.recall("life", Life, Life("", 0.0))
        self.incarnation, self.started = life.incarnation, life.started
        self.hostname = socket.gethostname() + (f"-{plan.rank}" if plan.local_nodes > 1 else "")
        self.terms = environment.terms(plan)
        self.folder = keeper.folder
        self.logs = self.folder / "logs" / self.incarnation
        self.logs.mkdir(parents=True, exist_ok=True)
        self.temp = Path(keeper.recall("temp", str, "") or folders.temp_folder(self.folder, os.environ))
        keeper.remember("temp", str(self.temp))
        self.place: Assignment | None = keeper.recall("place", Assignment | None, None)
        self.journal = Journal(
            self.logs, self.place.name if self.place else self.hostname, plan.settings.log_format
        )
        self.keys = Keys()
        self.port = 0
        self.rank: int | None = keeper.recall("rank", int | None, plan.rank)
        self.address: str = keeper.recall("address", str, "")
        # A poll on the head is open, or has just been answered.
        self.in_touch = False
        # Until then, trouble with Ray is put down to this node's having been cut off.
        self.excused_until = 0.0
        self.progress = "starting"
        self.ray = RayState()
        # Reasons not to count as ready, by their source.
        self.unready: dict[str, str] = {}
        # Which of "all", "head" and "worker" have had their set-up.
        self.set_up: set[str] = keeper.recall("set_up", set[str], set())
        self.failure: str = keeper.recall("failure", str, "")
        self.restarts: Counter[str] = Counter(keeper.recall("restarts", dict[str, int], {}))
        self.bring_up: dict[str, float] = keeper.recall("bring_up", dict[str, float], {})
        self.relay_ports: tuple[int, int] | None = keeper.recall("relay_ports", tuple[int, int] | None, None)
        self.probe_seconds: dict[str, float] = {}
        # Faults that the head has not heard of yet, with when each was noticed.
        self.faults: list[tuple[Fault, float]] = []
        self.last_noted = ""
        self.roll = 0
        self.leaving = False
        self.left = False
        self.outcome: Outcome | None = keeper.recall("outcome", Outcome | None, None)

    @property
    def name(self) -> str:
        return self.place.name if self.place else self.hostname

    @property
    def loopback(self) -> bool:
        return bool(self.address) and addresses.is_loopback(self.address)

    def not_ready(self) -> str:
        """Why this node is not ready; empty if it is."""
        place = self.place
        if self.failure or self.leaving or self.outcome:
            return self.failure or "stopping"
        if place is None or not (self.in_touch or self.ray.node_id):
            return self.progress
        if place.role == "spare":
            return "a spare, waiting for a place"
        if self.unready:
            return next(iter(self.unready.values()))
        if self.ray.phase != "up":
            return "waiting for the head's Ray" if self.ray.phase == "waiting" else f"Ray is {self.ray.phase}"
        if time.monotonic() < self.excused_until and not self.in_touch:
            return self.progress
        return "" if place.alive == self.ray.node_id else "Ray's node table does not show this node alive"

    def report(self) -> Report:
        place = self.place
        return Report(
            self.hostname,
            self.incarnation,
            self.address,
            self.port,
            self.terms,
            rank=place.rank if self.rank is None and place else self.rank,
            rank_given=self.rank is None,
            phase="failed" if self.failure else "left" if self.left else self.ray.phase,
            node_id=self.ray.node_id,
            raylet_port=self.ray.raylet_port,
            metrics_port=self.ray.metrics_port,
            unready=self.failure or next(iter(self.unready.values()), ""),
            restarts=sum(count for key, count in self.restarts.items() if key.startswith("node|")),
            drain=bool(place and place.drain),
            leaving=self.leaving,
            fault=self.faults[0][0] if self.faults else None,
            roll=self.roll if len(self.faults) < 2 else 0,
            stop_signal=(self.keeper.stop_signal or signal.SIGTERM * self.leaving)
            if self.plan.mode == "run"
            else 0,
            run=place.run if place else "",
            bring_up=self.bring_up if "ready" in self.bring_up else None,
        )

    def set_unready(self, source: str, reason: str) -> None:
        if self.unready.get(source, "") != reason:
            self.unready.pop(source, None)
            if reason:
                self.unready[source] = reason
            self.changed()

    def note(self, fault: Fault, consequence: str = "") -> Fault:
        """Journal a fault, and queue it for the head."""
        fault = self.say_fault(fault, consequence)
        self.tell_head(fault, time.monotonic())
        return fault

    def say_fault(self, fault: Fault, consequence: str = "") -> Fault:
        fault, self.last_noted = replace(fault, time=time.time()), str(fault)
        message = f"{fault}; {consequence}" if consequence else str(fault)
        self.journal.show(
            self.journal.record("fault", message, "warning" if fault.minor else "error", fault=fault)
        )
        return fault

    def tell_head(self, fault: Fault, noticed: float) -> None:
        if len(self.faults) < KEPT_FAULTS:
            self.faults.append((fault, noticed))
        self.changed()

    def count_restart(self, process: str, cause: str, whole_node: bool = False) -> None:
        self.restarts[f"{'node' if whole_node else 'part'}|{process}|{cause}"] += 1
        self.keeper.remember("restarts", dict(self.restarts))

    def reached(self, phase: str) -> None:
        """A phase of the first bring-up has ended."""
        if not {phase, "ready"} & self.bring_up.keys():
            self.bring_up[phase] = time.monotonic() - self.started - sum(self.bring_up.values())
            self.keeper.remember("bring_up", self.bring_up)
            self.journal.record("phase", phase, seconds=self.bring_up[phase])
            self.changed()

    def fail(self, fault: Fault, leave: bool) -> None:
        """This node will run no Ray again. With `leave` it exits; else it stays to learn the outcome."""
        self.failure = fault.text
        self.keeper.remember("failure", self.failure)
        self.keeper.remember("last_word", Outcome(UNAVAILABLE, str(fault), fault) if leave else None)
        self.changed()

    @property
    def last_word(self) -> Outcome | None:
        return self.keeper.recall("last_word", Outcome | None, None)

    def end(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self.keeper.remember("outcome", outcome)
            self.changed()

    def ray_endpoints(self, remote: bool = False) -> tuple[str, str] | None:
        """GCS's address and the dashboard's URL."""
        session = self.place and self.place.session
        if self.relay_ports and self.place and not remote:
            host, (gcs, dashboard) = relay.HOST, self.relay_ports
        elif session:
            host, gcs, dashboard = session.address, session.gcs_port, session.dashboard_port
        else:
            return None
        return join_port(host, gcs), f"http://{join_port(host, dashboard)}"

    def cluster_env(self, remote: bool = False) -> dict[str, str]:
        """What a driver needs. Only RAY_ADDRESS and its like are missing while there is no session."""
        env = environment.access(self.plan, self.keys.ray_token, self.loopback)
        head = self.place.lead.address if self.place else ""
        if not remote:
            env |= environment.for_address(self.address, addresses.own().get(self.address), head)
        if endpoints := self.ray_endpoints(remote):
            env |= {"RAY_ADDRESS": endpoints[0], "RAYBOOTD_HEAD_ADDRESS": head}
            if self.relay_ports and not remote:
                env["RAY_API_SERVER_ADDRESS"] = endpoints[1]
        return env
