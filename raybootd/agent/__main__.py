"""The agent's process, which a keeper starts: `python -m raybootd.agent`."""

import gc
import os
import traceback

import uvloop

from raybootd.agent.main import main

if __name__ == "__main__":
    gc.set_threshold(10_000)  # with thousands of polls held, each full collection takes a second
    try:
        uvloop.run(main())
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    os._exit(1)  # a thread stuck on a hung mount must not keep a broken agent from being replaced
