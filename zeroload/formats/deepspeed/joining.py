"""Recipes: how the whole model's tensors are made of those that the shards hold.

A layout gives a plan, which has a recipe for each name. It serves the weights and each of the optimizer's moments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.training import Training, cohorts_of
from zeroload.formats.deepspeed.flat import FlatGroup, Partition, Place
from zeroload.formats.views import Assembled, Block, Shape, is_row_major

Tables = Sequence[Mapping[str, StoredTensor]]
"""Each shard's tensors."""


class Tile(NamedTuple):
    """A block of the whole, and where it lies in a shard's tensor."""

    shard: int
    name: str
    origin: Shape = ()
    sizes: Shape = ()
    offset: int = 0
    strides: Shape | None = None


class Recipe(NamedTuple):
    tiles: tuple[Tile, ...]
    grid: Shape | None = None
    """What they cover. None if the one tile is taken as it is."""
    shape: Shape | None = None
    """Only if it is not the grid."""


Recipes = dict[str, Recipe]


def whole(shard: int, name: str) -> Recipe:
    return Recipe((Tile(shard, name),))


def as_they_are(catalog: Catalog) -> Recipes:
    """Every name from the first shard."""
    return {name: whole(0, name) for name in (*catalog.tensors, *catalog.extra_state, *catalog.unreadable)}


def tensors(plan: Recipes, tables: Tables, otherwise: Tables = ()) -> dict[str, StoredTensor]:
    """Those that have all their tiles, in one dtype, in `tables` or else in `otherwise`. Ties stay ties."""
    made: dict[object, StoredTensor] = {}
    result = {}
    for name, recipe in plan.items():
        for own in filter(None, (tables, otherwise)):
            sources = [own[tile.shard][tile.name] for tile in recipe.tiles if tile.name in own[tile.shard]]
            if len(sources) < len(recipe.tiles):
                break
            if len({source.dtype for source in sources}) == 1:
                key = *sources, *(tile[2:] for tile in recipe.tiles), *recipe[1:]
                result[name] = made[key] if key in made else made.setdefault(key, _make(recipe, sources))
                break
    return result


def _make(recipe: Recipe, sources: list[StoredTensor]) -> StoredTensor:
    if recipe.grid is None:
        return sources[0]
    blocks = []
    for tile, source in zip(recipe.tiles, sources, strict=True):
        strides = None if tile.strides is None or is_row_major(tile.sizes, tile.strides) else tile.strides
        view = FlatGroup([Partition(0, source)]).tensor(Place(0, tile.offset, tile.sizes, strides=strides))
        blocks.append(Block(tile.origin, tile.sizes, view))
    return Assembled(recipe.grid, sources[0].dtype, blocks, recipe.shape)


def catalog(plan: Recipes, shards: Sequence[Catalog], rounded: Tables) -> Catalog:
    """A tensor of which only some tiles have masters is taken from the `rounded` weights."""
    joined = dataclasses.replace(shards[0], extra_state={}, unreadable={}, unhooked=set())
    joined.tensors = tensors(plan, [shard.tensors for shard in shards], rounded)
    for name, recipe in plan.items():
        tiles = [(shards[tile.shard], tile.name) for tile in recipe.tiles]
        if name in joined.tensors:
            if all(old in shard.unhooked for shard, old in tiles):
                joined.unhooked.add(name)
        elif tiles[0][1] in tiles[0][0].extra_state:
            joined.extra_state[name] = tiles[0][0].extra_state[tiles[0][1]]
        else:
            reasons = (shard.unreadable[old] for shard, old in tiles if old in shard.unreadable)
            joined.unreadable[name] = next(reasons, "the files that hold its parts are missing, or don't agree")
    joined.notes = list(dict.fromkeys(note for shard in shards for note in shard.notes))
    joined.checks = [check for shard in shards for check in shard.checks]
    return joined


def training(plan: Recipes, shards: Sequence[Training[StoredTensor]]) -> Training[StoredTensor]:
    records = [shard.record for shard in shards]
    groups = list(records[0].groups)
    parameters: dict[tuple[int, str], tuple[int, dict[str, int | float]]] = {}
    for shard, record in enumerate(records):
        # A pipeline's stages need not have the same groups.
        numbers = {}
        for number, group in enumerate(record.groups):
            if group not in groups:
                groups.append(group)
            numbers[number] = number if groups[number : number + 1] == [group] else groups.index(group)
        for cohort in record.cohorts:
            about = numbers.get(cohort.group, cohort.group), cohort.scalars
            parameters |= {(shard, name): about for name in cohort.names}
    trained = {name: r for name, r in plan.items() if all(tile[:2] in parameters for tile in r.tiles)}
    record = dataclasses.replace(
        records[0],
        groups=groups,
        cohorts=cohorts_of((name, *parameters[recipe.tiles[0][:2]]) for name, recipe in trained.items()),
        # In the order of the ranks, among which the shard changes fastest.
        client_states=[state for row in zip(*(r.client_states for r in records), strict=False) for state in row],
        lost_client_state={key: why for record in records for key, why in record.lost_client_state.items()},
    )
    roles = shards[0].tensors
    return Training(record, {role: tensors(trained, [s.tensors.get(role, {}) for s in shards]) for role in roles})
