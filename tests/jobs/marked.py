"""Sends a marker between hosts: as an argument, in a large object, in a runtime environment, and in a job's logs."""

import asyncio
import json
import os
import time

import ray
from ray.job_submission import JobSubmissionClient
from ray.util.state import list_cluster_events, list_nodes, list_runtime_envs

MARKER = "the-users-" + "own-data"

ray.init(log_to_driver=False)
others = [
    {"raybootd/name": node["NodeName"], "raybootd/bare-head": "!true"}
    for node in ray.nodes()
    if node["Alive"]
    and node["NodeName"] != os.uname().nodename
    and "raybootd/bare-head" not in node["Labels"]
]


@ray.remote(num_cpus=0)
def repeat(word):
    return word * 100_000, len(list_nodes()) > 0


async def follow(job):
    return "".join([lines async for lines in jobs.tail_job_logs(job)])


objects = ray.get([repeat.options(label_selector=where).remote(MARKER) for where in others])
jobs = JobSubmissionClient()
job = jobs.submit_job(
    entrypoint=f"echo {MARKER} from $(hostname)",
    entrypoint_label_selector=others[-1],
    runtime_env={"env_vars": {"WORD": MARKER}},
)
while not jobs.get_job_status(job).is_terminal():
    time.sleep(0.2)
logs = [jobs.get_job_logs(job), asyncio.run(follow(job))]
# A runtime environment is listed only while something uses it.
holder = ray.remote(type("Holder", (), {})).options(
    num_cpus=0, label_selector=others[-1], runtime_env={"env_vars": {"WORD": MARKER}}
)
actor = holder.remote()
ray.get(actor.__ray_ready__.remote())
assert any(MARKER in str(one.runtime_env) for one in list_runtime_envs())
while not any(job in event.message for event in list_cluster_events()):
    time.sleep(0.5)
wanted = f"{MARKER} from {others[-1]['raybootd/name']}"
print(json.dumps([objects == [(MARKER * 100_000, True)] * len(others), *(wanted in text for text in logs)]))
