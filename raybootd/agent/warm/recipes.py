"""What each kind of actor imports. Every node adds what it has seen, so that the spares know it too."""

import hashlib
from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

MOST_RECIPES = 16
# A kind of actor that no node has had for this long gets no more twins. Nodes say so again after a fifth of it.
KEPT_FOR = 300.0


class Import(Struct, frozen=True):
    """As `warm.twin.Import`."""

    module: str
    names: tuple[str, ...] = ()
    changed: frozenset[str] = frozenset()
    threads: str | None = None
    folders: frozenset[str] = frozenset()
    # In a recipe it is the name alone, since each node and each session of Ray has its own folder of runs.
    working_folder: str | None = None


class Recipe(Struct, frozen=True):
    # Empty under `run`, whose attempts are all the same program.
    job: str
    actor_class: str
    # How its environment differs from its raylet's, and the threads that Ray has given it, if Ray has.
    env: dict[str, str | None]
    threads: str | None
    imports: tuple[Import, ...]
    # The most of them that one node has had at once, and the wall time at which a node last had one.
    count: int
    seen: float
    # When the run of Ray Train was first seen whose working folder stands in the imports, and that run.
    run: tuple[float, str] = (0, "")

    @property
    def key(self) -> str:
        kind = msgspec.json.encode((self.job, self.actor_class, self.env, self.threads), order="sorted")
        return hashlib.sha256(kind).hexdigest()[:16]


Recipes = dict[str, Recipe]


def merged(known: Recipes, more: Iterable[Recipe], now: float) -> Recipes:
    """Merging only ever adds, so that nodes agree in the end, whichever of them writes last."""
    recipes = dict(known)
    for recipe in more:
        recipes[recipe.key] = _both(recipes[recipe.key], recipe) if recipe.key in recipes else recipe
    recent = sorted(key for key, recipe in recipes.items() if now < recipe.seen + KEPT_FOR)
    return {key: recipes[key] for key in recent[:MOST_RECIPES]}


def _both(one: Recipe, other: Recipe) -> Recipe:
    if one.run[1] != other.run[1]:
        return max(one, other, key=lambda recipe: recipe.run)
    imports = {wanted.module: wanted for wanted in one.imports}
    for wanted in other.imports:
        first = imports.get(wanted.module, wanted)
        imports[wanted.module] = replace(
            first, changed=first.changed | wanted.changed, folders=first.folders | wanted.folders
        )
    seen = other.seen if other.seen > one.seen + KEPT_FOR / 5 else one.seen
    return replace(
        one,
        imports=tuple(imports.values()),
        count=max(one.count, other.count),
        seen=seen,
        run=min(one.run, other.run),
    )


def encode(recipes: Recipes) -> bytes:
    return msgspec.json.encode(list(recipes.values()), order="sorted")


def decode(text: bytes) -> list[Recipe]:
    """What cannot be read costs only a cold start."""
    try:
        return msgspec.json.decode(text, type=list[Recipe])
    except msgspec.DecodeError:
        return []
