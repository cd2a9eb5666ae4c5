"""The dashboard agent of a bare head: `python -m raybootd.patches.node.bare_agent AGENT_SCRIPT ARG...`.

It connects to Ray as a driver does. A bare head's raylet is hidden from drivers, so it would take
the worker's, look for jobs' logs in the wrong folder, and die with that raylet.
"""

import runpy
import sys

from ray._private import services

from raybootd.patches.node import supervisors

if __name__ == "__main__":
    del sys.argv[0]
    node_id = next(word.partition("=")[2] for word in sys.argv if word.startswith("--node-id="))
    services.find_node_ids = lambda: {node_id}
    supervisors.install(node_id)
    runpy.run_path(sys.argv[0], run_name="__main__")
