"""Telling the members and Ray what the head's deciders have decided."""

from raybootd.core.cluster.rendezvous import Notice, Personal, Rendezvous
from raybootd.core.cluster.table import Table
from raybootd.core.protocol.stored import Starting
from raybootd.core.turn import Turn


class Announcer:
    def __init__(self, turn: Turn, rendezvous: Rendezvous, table: Table, starting: list[Starting]) -> None:
        self._turn, self._rendezvous, self._roster, self._table = turn, rendezvous, rendezvous.roster, table
        for member in starting:
            self._roster.keep_seat(member)

    def kept(self) -> dict[str, object]:
        seats = self._roster.seats
        members = (m for m in (seats.starting if seats.waiting else ()) if m.rank != self._roster.head_rank)
        return {
            "starting": [
                Starting(m.report.hostname, m.report.address, m.report.port, m.rank) for m in members
            ]
        }

    def decide(self) -> None:
        seen, config, roster, attempt = (
            self._turn.seen,
            self._turn.config,
            self._roster,
            self._turn.seen.attempt,
        )
        assert seen.election.leadership
        roster.judge(seen.quarantines)
        notice = Notice(
            seen.election.leadership.lead,
            seen.cluster.state,
            seen.ray.session,
            attempt.run if attempt.begun else "",
            attempt.begun and attempt.final,
            attempt.roll,
            seen.cluster.outcome,
            # A worker needs the head's raylet in the table.
            open=bool(seen.ray.session and seen.ray.head_node_id and roster.seats.are_open),
            one_secret=seen.cluster.one_secret,
            restart=seen.restart.announced,
        )
        voters_ask = config.mode == "serve" and not config.store and config.ray_silence_limit is not None
        idle = voters_ask and seen.work.known and not any(job.is_work for job in seen.work.jobs)
        personal = Personal(seen.may_drain, seen.quarantines.repairing, seen.losses.notes, idle)
        self._rendezvous.publish(notice, personal, seen.cluster.progress)
        self._rendezvous.answer_polls()
        self._table.decide()
