"""Turn a set of machines into a Ray cluster and keep it one.

The public Python interface is the names below and `raybootd.testing`. All else may change.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from raybootd.errors import RaybootdError
    from raybootd.jobs.each import each
    from raybootd.jobs.launch import ray_launch

__version__ = "0.4.0"
__all__ = ["RaybootdError", "__version__", "each", "ray_launch"]

_HOMES = {"RaybootdError": "errors", "each": "jobs.each", "ray_launch": "jobs.launch"}


def __getattr__(name: str) -> object:
    """Imported on first use, since every keeper, command and Python process of a job imports this package."""
    import importlib

    if name not in _HOMES:
        raise AttributeError(f"module 'raybootd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raybootd.{_HOMES[name]}"), name)
