"""Ray's script that applies a runtime environment, followed by `node_variables.restore`.

The raylet runs this file by its path, and knows it by its name.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    ray = importlib.util.find_spec("ray")
    assert ray and ray.origin
    script = Path(ray.origin).with_name("_private") / "workers" / "setup_worker.py"
    # As if Python had been started on that script, and not in this folder.
    sys.path[:1] = (
        [str(script.parent)] if Path(sys.path[0]) == Path(__file__).resolve().parent else sys.path[:1]
    )

    from raybootd.rayctl import node_variables

    own, become = dict(os.environ), os.execvp

    def become_worker(*arguments: Any, **options: Any) -> None:
        node_variables.restore(os.environ, own)
        become(*arguments, **options)

    os.execvp = become_worker  # type: ignore[assignment]
    runpy.run_path(str(script), run_name="__main__")
