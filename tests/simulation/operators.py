"""Promise 16, for operators: what one of them has taken out stays out until that one puts it back."""

from collections import defaultdict

from raybootd.core.hostlist import expand


class Operators:
    """Each record is of one agent in one time as head, since another head may not have heard of an order."""

    def __init__(self):
        self._asked = {}
        # Each hold is a host's name, a user, and the id of a roll or else the command that made it.
        self._holds = defaultdict(set)

    @staticmethod
    def _office(agent):
        term = agent.keeper.memory.get("term")
        return term and (agent, term["lead"]["epoch"])

    def asked(self, agent, request):
        order, office = request.message, self._office(agent)
        if office and request.route in ("drain", "remove"):
            self._asked[agent, request.number] = office, request
        elif office and request.route == "undrain":
            self._holds[office] = {
                (host, user, holder)
                for host, user, holder in self._holds[office]
                if host != order.node or not (order.force or self._may_release(order, user, holder))
            }

    @staticmethod
    def _may_release(order, user, holder):
        if order.holder:
            return holder == order.holder or (user == order.user and holder not in ("drain", "remove"))
        return user == order.user or not (user and order.user)

    def answered(self, agent, reply):
        office, request = self._asked.pop((agent, reply.request), (None, None))
        if office and getattr(reply.answer, "done", False):
            order = request.message
            # A roll of the last release has no id.
            holder = order.holder or (order.reason if order.reason.startswith("roll: ") else request.route)
            self._holds[office] |= {(peer.host, order.user, holder) for peer in expand(order.node)}

    def undone(self, agent, decisions):
        """A hold that these decisions, which that agent is about to store, have dropped."""
        office = self._office(agent)
        if not (office and decisions and decisions.epoch == office[1]):
            return None
        for host, user, holder in sorted(self._holds[office]):
            if host not in (decisions.removed if holder == "remove" else decisions.drained):
                return f"{host} is back, though {user or 'someone'} has not ended the hold of {holder}"
        return None

    def is_held(self, agent, name):
        return any(host == name for host, _, _ in self._holds.get(self._office(agent), ()))
