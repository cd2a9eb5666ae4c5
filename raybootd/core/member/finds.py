"""Telling other nodes who is head. A question may be held until there is news."""

from raybootd.core.protocol.effects import Reply
from raybootd.core.protocol.messages import Find, Leader, Sighting
from raybootd.core.protocol.views import Stage
from raybootd.core.turn import Turn


class Finds:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._held: dict[int, Find] = {}
        self._last_news: tuple[int | None, bool] = None, False

    def asked(self, number: int, find: Find) -> None:
        self._held[number] = find
        if not find.hold or self._is_news(find):
            self.answer(number)

    def decide(self) -> None:
        head = self._known_head()
        news = head.epoch if head else None, self._turn.seen.shutdown.stop_ordered
        if self._held and news != self._last_news:
            self._last_news = news
            for number in [number for number, find in self._held.items() if self._is_news(find)]:
                self.answer(number)

    def answer(self, number: int) -> bool:
        """False if no question of that number is held."""
        if (find := self._held.pop(number, None)) is None:
            return False
        turn, seen, record = self._turn, self._turn.seen, self._turn.seen.election.record
        assignment = seen.link.assignment
        sighting = Sighting(
            turn.name,
            turn.me.incarnation,
            turn.me.rank,
            self._known_head(),
            seen.shutdown.stop_ordered,
            turn.config.voter_names,
            voters_settled=bool(seen.election.votes and record.head and not record.former_voters),
            epoch=record.epoch,
            listed_as=turn.config.listed_as,
            decisions=record.decisions if find.with_decisions else None,
            sets_no_example=seen.shutdown.stage is not Stage.STAYING or not turn.config.kept_unencrypted,
            final_under=assignment.lead.incarnation if assignment and assignment.final else "",
        )
        turn.do(Reply(number, sighting))
        return True

    def _known_head(self) -> Leader | None:
        election, link = self._turn.seen.election, self._turn.seen.link
        if election.votes:
            return election.head
        return link.assignment.lead if link.assignment and link.in_touch else None

    def _is_news(self, find: Find) -> bool:
        head = self._known_head()
        return self._turn.seen.shutdown.stop_ordered or bool(head and head.epoch != find.unless)
