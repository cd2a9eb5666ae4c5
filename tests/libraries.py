"""Installed libraries for the tests of warm starts."""

import textwrap

# It notes all that an import might depend on.
SLOW = """
import os, sys, time
BEGAN, PID, VERSION, COPIED = time.time(), os.getpid(), {version!r}, os.environ.get("SLOW_SETTING")
SAW = dict(
    argv=[word for word in sys.argv if not word.startswith(("--worker-id", "--worker-launch-time"))],
    folder=os.getcwd(),
    path=sys.path[:],
    variables={{name: value for name, value in os.environ.items() if name != "RAYBOOTD_OWNER"}},
    has_joined="ray" in sys.modules and sys.modules["ray"].is_initialized(),
    modules=sorted(sys.modules),
)
os.environ["SLOW_WAS_HERE"] = "yes"
print("slow is imported", flush=True)
"""


def install(folder, name="slow", source=None, version="1"):
    """Returns the folder, for PYTHONPATH."""
    packages = folder / "site-packages"
    packages.mkdir(exist_ok=True)
    (packages / f"{name}.py").write_text(textwrap.dedent(source) if source else SLOW.format(version=version))
    return packages
