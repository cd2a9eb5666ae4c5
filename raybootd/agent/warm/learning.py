"""Turning what this node's workers report into recipes."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from raybootd.agent.warm.recipes import Import, Recipe
from raybootd.keeper import tree
from raybootd.rayctl import warm
from raybootd.warm import variables

# An actor counts once it has lived this long, and has imported nothing for a third of that.
SETTLED_AFTER = 15.0


@dataclass
class _Worker:
    env: dict[str, str | None]
    # Its own value of OMP_NUM_THREADS, which Ray leaves alone.
    own_threads: str | None
    counts_from: float
    imports: list[Import] = field(default_factory=list)
    # Its job and its class, once it is an actor.
    actor: tuple[str, str] | None = None


class Learning:
    def __init__(self, by_job: bool) -> None:
        self._by_job = by_job
        self._workers: dict[int, _Worker] = {}

    def started(self, pid: int, overlay: dict[str, str | None], env: dict[str, str]) -> None:
        self._workers[pid] = _Worker(overlay, env.get(variables.THREADS), time.monotonic() + SETTLED_AFTER)

    def imported(self, pid: int, wanted: Import) -> None:
        if worker := self._workers.get(pid):
            worker.imports.append(wanted)
            worker.counts_from = max(worker.counts_from, time.monotonic() + SETTLED_AFTER / 3)

    def recipes(self, ray_logs: Path) -> list[Recipe]:
        """Of the actors that live here. It blocks."""
        found = []
        for pid, worker in list(self._workers.items()):
            if tree.read(pid) is None:
                del self._workers[pid]
            elif time.monotonic() >= worker.counts_from and warm.is_worth_a_twin(worker.imports):
                worker.actor = worker.actor or warm.actor_of(pid, ray_logs)
                if worker.actor:
                    found.append(self._recipe(worker, *worker.actor))
        counts = Counter(recipe.key for recipe in found)
        return [replace(recipe, count=counts[recipe.key]) for recipe in found]

    def _recipe(self, worker: _Worker, job: str, actor_class: str) -> Recipe:
        imports = tuple(worker.imports)
        given = (wanted.threads for wanted in imports if wanted.threads != worker.own_threads)
        return Recipe(job * self._by_job, actor_class, worker.env, next(given, None), imports, 1, time.time())
