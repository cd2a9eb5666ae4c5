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
    run: tuple[float, str] = (0, "")


class Learning:
    def __init__(self, by_job: bool) -> None:
        self._by_job = by_job
        self._workers: dict[int, _Worker] = {}

    def started(self, pid: int, overlay: dict[str, str | None], env: dict[str, str]) -> None:
        self._workers[pid] = _Worker(overlay, env.get(variables.THREADS), time.monotonic() + SETTLED_AFTER)

    def may_be_of_run(self, pid: int, run: str) -> None:
        if run and (worker := self._workers.get(pid)):
            worker.run = time.time(), run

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
                    found.append(self._recipe(worker, ray_logs, *worker.actor))
        counts = Counter(recipe.key for recipe in found)
        return [replace(recipe, count=counts[recipe.key]) for recipe in found]

    def _recipe(self, worker: _Worker, ray_logs: Path, job: str, actor_class: str) -> Recipe:
        run = worker.run if actor_class == warm.TRAIN_WORKER else (0, "")
        # No other change of folder is sure to be the same for the next actor.
        runs = warm.folder_of_runs(ray_logs)
        imports = tuple(
            replace(one, changed=one.changed - {variables.FOLDER}, working_folder=folder.name)
            if run[1] and (folder := Path(one.working_folder or "")).parent == runs
            else replace(one, working_folder=None)
            for one in worker.imports
        )
        given = (wanted.threads for wanted in imports if wanted.threads != worker.own_threads)
        return Recipe(
            job * self._by_job, actor_class, worker.env, next(given, None), imports, 1, time.time(), run
        )
