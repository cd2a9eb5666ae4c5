"""How this node stands, from all views: for the head, for `/readyz`, and for whoever watches it start."""

import signal

from raybootd.core.protocol.asks import End, JournalWhole, Reached
from raybootd.core.protocol.effects import Say, ShowProgress, TellSupervisor
from raybootd.core.protocol.messages import Outcome, Report
from raybootd.core.protocol.views import Stage, Views
from raybootd.core.turn import Turn
from raybootd.core.units import show_duration
from raybootd.errors import UNAVAILABLE


def progress(seen: Views) -> str:
    """What this node waits for, or how the cluster stands."""
    if seen.is_head and seen.link.in_touch:
        return seen.cluster.progress
    return seen.link.progress or seen.host.waiting or "starting"


def _unready(seen: Views) -> str:
    preload = "it is trying the modules of --preload" if seen.host.checks_preload else ""
    return seen.health.unready or seen.services.unready or seen.ray.unready or preload


def not_ready(turn: Turn) -> str:
    """Why this node is not ready; empty if it is."""
    seen = turn.seen
    link, shutdown, raylet = seen.link, seen.shutdown, seen.ray.own
    if shutdown.failure or shutdown.drains or shutdown.outcome:
        return shutdown.failure or "stopping"
    if seen.health.quarantine:
        return f"quarantined: {seen.health.quarantine.reason}"
    if link.assignment is None or not (link.in_touch or raylet.node_id):
        return progress(seen)
    if link.assignment.role == "spare":
        return "a spare, waiting for a place"
    if unready := _unready(seen):
        return unready
    if raylet.phase != "up":
        return "waiting for the head's Ray" if raylet.phase == "waiting" else f"Ray is {raylet.phase}"
    if turn.now < link.cut_off_until and not link.in_touch:
        return progress(seen)
    return "" if link.assignment.alive == raylet.node_id else "Ray's node table does not show this node alive"


def report(turn: Turn) -> Report:
    me, config, seen = turn.me, turn.config, turn.seen
    host, shutdown, raylet, assignment = seen.host, seen.shutdown, seen.ray.own, seen.link.assignment
    unreported, left = seen.faults.unreported, shutdown.stage >= Stage.SAYING_GOODBYE
    domain, switch = host.topology or ("", "")
    return Report(
        me.hostname,
        me.incarnation,
        host.address,
        me.port,
        me.compatibility,
        rank=assignment.rank if me.rank is None and assignment else me.rank,
        rank_given=me.rank is None,
        phase="failed" if shutdown.failure else "left" if left else raylet.phase,
        node_id=raylet.node_id,
        raylet_port=raylet.raylet_port,
        metrics_port=raylet.metrics_port,
        unready=shutdown.failure or _unready(seen),
        restarts=sum(n for key, n in seen.faults.restarts.items() if key.startswith("node|")),
        drain=bool(assignment and assignment.drain),
        leaving=shutdown.drains,
        grace=config.grace if shutdown.drains else None,
        fault=unreported[0][0] if unreported else None,
        # The roll call is answered only with the last of the faults that it may have found.
        roll=seen.ray.roll if len(unreported) < 2 else 0,
        stop_signal=(host.stop_signal or signal.SIGTERM * shutdown.stop_ordered) * (config.mode == "run"),
        run=assignment.run if assignment else "",
        bring_up=seen.bring_up if "ready" in seen.bring_up else None,
        killed_after=host.killed_after,
        remark=seen.election.store_problem or seen.ray.limits,
        suspicion=seen.health.suspicion,
        quarantine=seen.health.quarantine,
        domain=domain,
        switch=switch,
        rdma_ports=host.rdma_ports,
        listed_as=config.listed_as,
        voters=config.voter_names,
        profile=host.profile,
        has_former_secret=host.has_former_secret,
        finding=seen.health.finding,
        wants_repair=seen.repair.wanted,
        repairing=seen.repair.under_way,
        libraries=host.libraries,
        cold=host.cold,
        restart=seen.restart.agent_is_of,
    )


class Readiness:
    """Times the first bring-up, and keeps the progress line and systemd's status true."""

    def __init__(self, turn: Turn, bring_up: dict[str, float]) -> None:
        self._turn, self._bring_up = turn, bring_up
        self._progress_shown = self._status_told = ""
        self._ready_said = not turn.me.first_agent
        # A node that has joined before is not late because its new agent has no keys yet.
        self._waits_since = turn.now if turn.seen.link.assignment else turn.me.started

    def view(self) -> dict[str, float]:
        return self._bring_up

    def kept(self) -> dict[str, object]:
        return {"bring_up": self._bring_up}

    def reached(self, ask: Reached) -> bool:
        turn, phases = self._turn, self._bring_up
        if ask.phase in phases or "ready" in phases:
            return False
        seconds = turn.now - turn.me.started - sum(phases.values())
        self._bring_up = phases | {ask.phase: seconds}
        turn.do(Say(ask.phase, kind="phase", shown=False, seconds=seconds))
        return True

    def decide(self) -> None:
        turn, seen = self._turn, self._turn.seen
        if not not_ready(turn):
            self.reached(Reached("ready"))
            if seen.link.in_touch and not (seen.faults.unreported or seen.is_head):
                turn.ask(JournalWhole())

    def give_up_in_time(self) -> None:
        """For a node that is still without its keys. After that, the link to the head keeps the deadline."""
        turn, limit = self._turn, self._turn.config.join_timeout
        if turn.config.mode == "run" and turn.waited_until(self._waits_since + limit):
            turn.ask(
                End(Outcome(UNAVAILABLE, f"gave up after {show_duration(limit)}: {progress(turn.seen)}"))
            )

    def show(self) -> None:
        turn, seen, line = self._turn, self._turn.seen, progress(self._turn.seen)
        joined = seen.link.assignment if seen.link.in_touch else None
        settled = joined and joined.state in ("ready", "stopping")
        shown = "" if settled or seen.shutdown.stage is not Stage.STAYING else line
        if shown != self._progress_shown:
            self._progress_shown, self._ready_said = shown, self._ready_said and not (shown and joined)
            turn.do(ShowProgress(shown))
        if joined and joined.state == "ready" and not self._ready_said:
            self._ready_said = True
            if turn.config.mode == "serve":
                turn.say(f"ready: {line}")
        status = f"{joined.role}, {line}, head {joined.lead.name}" if joined else line
        if status != self._status_told:
            self._status_told = status
            turn.do(TellSupervisor(status))
