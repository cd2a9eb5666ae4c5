"""An idle `ray start` of release 0.3 imports this once it gets its orders, also after the upgrade. Delete it after 0.4."""

from raybootd.patches.node.adapted_node import install

__all__ = ["install"]
