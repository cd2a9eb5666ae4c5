"""What each agent has really been told of the others. A host may be given up on this, and on nothing less."""

import math
from collections import defaultdict

from raybootd.core.protocol.silence import KEEPALIVE_SILENCE, PROBE_PERIOD


class Evidence:
    """Each record is kept by the pair of the host that observes and the host that is observed."""

    def __init__(self, world):
        self._world = world
        # Seconds of failed probes since the last word; and when a silence last was long enough.
        self._silent, self._found_gone = defaultdict(float), {}
        # When the head sent the last beat to which that voter has agreed.
        self._confirmed = {}
        # Since when a host's polls have brought it no assignment.
        self.out_of_touch = {}

    def heard(self, observer, host):
        if self._silent.pop((observer, host), 0.0) >= self._world.config.silence_timeout:
            self._found_gone[observer, host] = self._world.now

    def poll_broke(self, head, host):
        """The head cannot tell that from keepalive, which has waited this long already."""
        self._silent[head, host] = max(self._silent[head, host], KEEPALIVE_SILENCE)

    def probe_failed(self, observer, host):
        self._silent[observer, host] += PROBE_PERIOD

    def silence(self, observer, host):
        return self._silent.get((observer, host), 0.0)

    def has_lost(self, observer, host, within):
        """It has found that host silent for the whole timeout, and had no word of it until `within` seconds ago."""
        return (
            self.silence(observer, host) >= self._world.config.silence_timeout
            or self._world.now < self._found_gone.get((observer, host), -math.inf) + within
        )

    def beat_confirmed(self, head, voter, sent):
        self._confirmed[head, voter] = max(sent, self._confirmed.get((head, voter), sent))

    def unconfirmed(self, head):
        """Seconds since that head sent the last beat to which a majority has agreed."""
        if not (others := head.config().voters // 2):
            return 0.0
        beats = sorted((sent for (asker, _), sent in self._confirmed.items() if asker is head), reverse=True)
        return self._world.now - beats[others - 1] if len(beats) >= others else math.inf
