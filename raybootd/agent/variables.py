"""Where a driver on this node finds Ray, and the variables that tell it."""

import os

from raybootd import consent
from raybootd.agent.context import Context
from raybootd.core.hostlist import join_port
from raybootd.host import addresses
from raybootd.rayctl import environment


def on_loopback(context: Context) -> bool:
    address = context.snapshot.report.address
    return bool(address) and addresses.is_loopback(address)


def ray_endpoints(context: Context, remote: bool = False) -> tuple[str, str] | None:
    """GCS's address and the dashboard's URL. A `remote` caller cannot use this node's relay."""
    assignment = context.snapshot.assignment
    if context.me.relay and assignment and not remote:
        host, gcs, dashboard = context.me.relay
    elif assignment and (session := assignment.session):
        host, gcs, dashboard = session.address, session.gcs_port, session.dashboard_port
    else:
        return None
    encrypted = context.plan.settings.tls and context.me.early_port
    url = join_port(addresses.LOOPBACK, context.me.early_port) if encrypted else join_port(host, dashboard)
    return join_port(host, gcs), f"http://{url}"


def cluster_env(context: Context, remote: bool = False) -> dict[str, str]:
    """What a driver needs. Only RAY_ADDRESS and its like are missing while there is no session."""
    address, assignment = context.snapshot.report.address, context.snapshot.assignment
    env = environment.access(context.plan, context.keys.ray_token, on_loopback(context))
    head = assignment.lead.address if assignment else ""
    if not remote:
        env |= environment.for_address(address, addresses.own().get(address), head) | context.ray_tls
        env |= consent.variables(os.getppid())
    if endpoints := ray_endpoints(context, remote):
        gcs, dashboard = endpoints
        early = context.me.early_port and context.snapshot.dashboard_starting and not remote
        if early:
            dashboard = f"http://{addresses.LOOPBACK}:{context.me.early_port}"
        env |= {"RAY_ADDRESS": gcs, "RAY_DASHBOARD_ADDRESS": dashboard, "RAYBOOTD_HEAD_ADDRESS": head}
        if early or ((context.me.relay or context.plan.settings.tls) and not remote):
            env["RAY_API_SERVER_ADDRESS"] = dashboard
    return env
