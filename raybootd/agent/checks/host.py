"""The checks of `doctor`, as a node starts. Ray waits for those of the hardware; the rest are said in passing."""

import contextlib
import os

from raybootd.agent.checks.hardware import Hardware
from raybootd.agent.context import Context
from raybootd.config import secret
from raybootd.core.events import HostChecked
from raybootd.core.messages import Fault
from raybootd.host import checks, gpus
from raybootd.rayctl.surprises import surprises


async def check_host(context: Context, hardware: Hardware, found: gpus.Gpus | None) -> HostChecked:
    """`found` is None for a node that an earlier agent has checked already."""
    plan, me, name = context.plan, context.me, context.snapshot.name
    if me.first_agent and not (plan.local_nodes and me.rank):
        with contextlib.suppress(OSError):
            for finding in await context.disk.run(_limits, context):
                if finding.level != "ok":
                    context.journal.say(f"{name}: {finding}", "warning")
    await hardware.start()
    exempt = plan.settings.dedicated_head and me.rank == 0
    if plan.settings.gpus is not None and found and not (exempt or context.snapshot.report.quarantine):
        count = checks.gpu_count(found, plan.settings.gpus)
        if count.level == "fault":
            return HostChecked(Fault(name, "GPUs", f"is refused: it {count}"))
    return HostChecked()


def _limits(context: Context) -> list[checks.Finding]:
    findings = [
        checks.open_files(),
        checks.processes(),
        checks.shared_memory(),
        checks.locked_memory(),
        checks.disk("temp", context.folders.temp),
        *surprises(context.plan, os.environ, context.folders.temp),
    ]
    if context.plan.settings.secret_file and (file := secret.named_file(context.plan.settings, os.environ)):
        with contextlib.suppress(OSError):
            findings.append(checks.secret_mode(file))
    return findings
