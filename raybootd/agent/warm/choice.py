"""Which kind of twin a worker may take.

A raylet does not say what it starts a worker for. So a worker gets a twin only while all actors that wait for one
here are of a single kind that has been seen before, or are helpers of Ray's, for which a twin of Ray Train's worker will do.
"""

from collections.abc import Sequence

from raybootd.agent.warm.recipes import Recipe
from raybootd.rayctl.warm import HELPERS, WaitingActor


class Cold(Exception):
    """Why the start must be cold."""


def choose(
    recipes: Sequence[Recipe], env: dict[str, str | None], waiting: Sequence[WaitingActor]
) -> Recipe | None:
    """`recipes` are those of the worker's job, and `env` is as in them. None if only helpers wait."""
    chosen: dict[str, Recipe] = {}
    helper_waits = False
    for actor in waiting:
        if actor.actor_class in HELPERS:
            helper_waits = True
            continue
        known = [
            recipe
            for recipe in recipes
            if recipe.actor_class == actor.actor_class and recipe.threads in (None, actor.threads)
        ]
        if not known:
            raise Cold(
                f"it may be for a {actor.actor_class}, and no such actor has run long enough to have twins"
            )
        chosen |= {recipe.key: recipe for recipe in known if recipe.env == env}
    if len({recipe.imports for recipe in chosen.values()}) > 1:
        names = " or a ".join(sorted(recipe.actor_class for recipe in chosen.values()))
        raise Cold(f"it may be for a {names}, whose imports differ")
    if not (chosen or helper_waits):
        raise Cold("no actor waits for it that has had this runtime environment before")
    return next(iter(chosen.values()), None)
