"""Probing a head that has gone quiet."""

import asyncio

from raybootd.core.messages import Fault, Leader
from raybootd.core.silence import PROBE_PERIOD, HeadWatch, Probe
from raybootd.net import probes
from raybootd.rayctl.rpc import Rpc


async def until_gone(head: Leader, watch: HeadWatch) -> Fault:
    """Returns once the head counts as gone. The caller cancels this when it hears from the head's agent."""
    while not watch.verdict:
        agent, gcs, _ = await asyncio.gather(
            probes.connect(head.address, head.port), _gcs(head), asyncio.sleep(PROBE_PERIOD)
        )
        watch.probed(agent, gcs)
    return Fault(
        head.name,
        "host" if watch.silent else "agent",
        watch.verdict,
        lag=max(watch.silent, watch.refused, watch.mute),
    )


async def _gcs(head: Leader) -> Probe:
    found = await probes.connect(head.address, head.gcs_port)
    if found is Probe.ACCEPTS_BUT_NO_REPLY and await Rpc(head.address, head.gcs_port).healthy(PROBE_PERIOD):
        return Probe.ANSWERED
    return found
