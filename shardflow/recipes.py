"""What can be told of a recipe without running it, and changes to its earlier stages."""

import logging

from shardflow.compiler import compile_recipe
from shardflow.graph.recipe import Grouped, Operation, Recipe
from shardflow.stages.decode import Decode
from shardflow.stages.pack import Pack

log = logging.getLogger("shardflow")


def warn_of_lost_length(recipe: Recipe) -> None:
    if recipe.source.exact and compile_recipe(recipe).counted[-1]:
        log.warning(
            "under a DataLoader with several workers an exact mix has no known length, and gives a few more batches "
            "than len() says. A trainer that stops at len() loses those; use sf.Loader"
        )


def lacks_segments(recipe: Recipe) -> bool:
    """Whether some rows of a token set surely come without. A function of the user's may add them."""
    if any(isinstance(operation, Pack) or getattr(operation, "user", False) for operation in recipe.operations):
        return False
    return not recipe.source.has_segments or any(map(lacks_segments, recipe.source.recipes.values()))


def all_operations(recipe: Recipe) -> list[Operation]:
    """With those of a mix's sources."""
    inner = (operation for child in recipe.source.recipes.values() for operation in all_operations(child))
    return [*inner, *recipe.operations]


def with_cache(operations: tuple[Operation, ...], size: int) -> tuple[Operation, ...]:
    """The last decode gets it, if it could be all that the user means."""
    for place, operation in reversed(list(enumerate(operations))):
        changed: Operation | None = None
        if isinstance(operation, Decode):
            changed = operation.cached(size)
        elif isinstance(operation, Grouped) and operation.before and isinstance(last := operation.before[-1], Decode):
            changed = operation._replace(before=(*operation.before[:-1], last.cached(size)))
        if changed:
            return (*operations[:place], changed, *operations[place + 1 :])
        if getattr(operation, "user", False) and not getattr(operation, "filters", False):
            break
    raise ValueError("put cache after decode, and before your own functions: those may be random, and are never cached")
