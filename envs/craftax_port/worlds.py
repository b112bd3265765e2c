"""A new world: six floors of terrain from Perlin noise, and three dungeons of rooms and corridors."""

from typing import Any

import numpy as np
from craftax.craftax.world_gen.world_gen_configs import ALL_DUNGEON_CONFIGS, ALL_SMOOTHGEN_CONFIGS

from envs.compiled import helper
from envs.craftax_port.keys import Key, bits, child, choice, pick, randint, skip, subkey, uniform
from envs.craftax_port.state import (
    FIRST_ENEMY_SHOT,
    NUM_FLOORS,
    NUM_SLOTS,
    SIZE,
    WAVE_STEPS,
    Action,
    Block,
    Floor,
    Item,
    World,
    inside,
    light_torch,
)


def _records(configs: Any) -> np.ndarray:
    columns = {name: np.asarray(column) for name, column in vars(configs).items()}
    fields = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    return np.array(list(zip(*columns.values(), strict=True)), np.dtype(fields, align=True))


_TERRAINS = _records(ALL_SMOOTHGEN_CONFIGS)
_TERRAIN_FLOORS = (0, 2, 5, 6, 7, 8)
_DUNGEONS = _records(ALL_DUNGEON_CONFIGS)
_DUNGEON_FLOORS = (1, 3, 4)
_CENTRE = SIZE // 2
_NUM_ROOMS = 8


@helper
def generate_world(world: World, key: Key) -> None:
    """Fill a record of zeros."""
    key = subkey(key, 0)
    for number, level in enumerate(_TERRAIN_FLOORS):
        _generate_terrain(world.floors[level], _TERRAINS[number], child(key, 1 + number))
    for number, level in enumerate(_DUNGEON_FLOORS):
        _generate_dungeon(world.floors[level], _DUNGEONS[number], child(skip(key, 1), 1 + number))

    shuffle = subkey(subkey(key, 2), 0)
    for effect in range(6):
        rank = 0
        for other in range(6):
            rank += (bits(shuffle, other), other) < (bits(shuffle, effect), effect)
        world.potion_effects[rank] = effect

    for level in range(NUM_FLOORS):
        for slot in range(FIRST_ENEMY_SHOT, NUM_SLOTS):
            shot = world.floors[level].mobs[slot]
            shot.row_step = shot.column_step = 1
    world.floors[0].kills = 10  # so the first ladder is open
    world.row = world.column = _CENTRE
    world.facing = Action.UP
    world.health = world.food = world.drink = world.energy = world.mana = 9
    world.dexterity = world.strength = world.intelligence = 1
    world.wave_steps_left = WAVE_STEPS


@helper
def _random_tile(floor: Floor, block: int, key: Key) -> tuple[int, int]:
    """One that holds this block, or the first tile if none does."""
    count = 0
    for each in floor.blocks.flat:
        count += each == block
    rank = pick(key, count)
    for row in range(SIZE):
        for column in range(SIZE):
            rank -= floor.blocks[row, column] == block
            if rank < 0:
                return row, column
    return 0, 0


@helper
def _place_ladders(floor: Floor, block: int, key: Key, goes_down: bool, goes_up: bool) -> None:
    row, column = _random_tile(floor, block, subkey(key, 0))
    floor.ladder_down[0], floor.ladder_down[1] = row, column
    if goes_down:
        floor.items[row, column] = Item.LADDER_DOWN
    row, column = _random_tile(floor, block, subkey(key, 1))
    floor.ladder_up[0], floor.ladder_up[1] = row, column
    if goes_up:
        floor.items[row, column] = Item.LADDER_UP


# -------------------------------------------------------------------------------------------------------- terrain


@helper
def _noise(key: Key, rows: int, columns: int) -> np.ndarray:  # -> [SIZE, SIZE]
    """Perlin noise on a lattice of so many cells, stretched to the range from 0 to 1."""
    key = subkey(subkey(key, 0), 0)
    noise = np.zeros((SIZE, SIZE))
    height, width = SIZE // rows, SIZE // columns
    for corner in range((rows + 1) * (columns + 1)):  # each adds a ramp to the cells around it
        angle = 2 * np.pi * uniform(key, corner)
        cos, sin = np.cos(angle), np.sin(angle)
        corner_row, corner_column = height * (corner // (columns + 1)), width * (corner % (columns + 1))
        for row in range(max(corner_row - height + 1, 0), min(corner_row + height, SIZE)):
            for column in range(max(corner_column - width + 1, 0), min(corner_column + width, SIZE)):
                down, across = (row - corner_row) / height, (column - corner_column) / width
                noise[row, column] += _fade(down) * _fade(across) * (down * cos + across * sin)

    lowest = highest = 0.0  # which it is at the corners
    for value in noise.flat:
        lowest, highest = min(lowest, value), max(highest, value)
    for row in range(SIZE):
        for column in range(SIZE):
            noise[row, column] = (noise[row, column] - lowest) / (highest - lowest)
    return noise


@helper
def _fade(offset: float) -> float:
    t = 1 - abs(offset)
    return t * t * t * (t * (6 * t - 15) + 10)


@helper
def _generate_terrain(floor: Floor, style: Any, key: Key) -> None:
    waters = _noise(subkey(key, 0), 3, 3)
    heights = _noise(subkey(key, 2), 3, 3)
    tunnels = _noise(subkey(key, 3), 6, 24)
    forests = _noise(subkey(key, 5), 12, 12)
    tree_key, ore_key = skip(key, 6), subkey(key, 6)
    ore_keys = (subkey(ore_key, 0), subkey(ore_key, 1), subkey(ore_key, 2), subkey(ore_key, 3), subkey(ore_key, 4))

    for tile in range(SIZE * SIZE):
        row, column = tile // SIZE, tile % SIZE
        distance = np.sqrt((row - _CENTRE) ** 2 + (column - _CENTRE) ** 2)  # the start is kept low and dry
        wetter = min(distance / style.player_proximity_map_water_strength, style.player_proximity_map_water_max)
        higher = min(distance / style.player_proximity_map_mountain_strength, style.player_proximity_map_mountain_max)
        water = waters[row, column] + wetter - 1
        height = heights[row, column] + higher - 0.95
        forest = forests[row, column]

        if height > 0.85 and water > 0.4:
            block = style.inner_mountain_block
        elif height > 0.7:
            block = style.path_block if max(tunnels[row, column], tunnels[column, row]) > 0.8 else style.mountain_block
        elif water > style.water_threshold:
            block = style.sea_block
        else:
            block = style.coast_block if water > style.sand_threshold else style.default_block

        may_grow = block == style.tree_requirement_block and forest > style.tree_threshold_perlin
        if may_grow and uniform(tree_key, tile) > style.tree_threshold_uniform:
            block = style.tree
        for ore in range(5):
            chance = style.ore_chances[ore]
            if block == style.ore_requirement_blocks[ore] and chance > 0 and uniform(ore_keys[ore], tile) < chance:
                block = style.ores[ore]
        if height > 0.85 and forest > 0.7:
            block = style.lava
            if block == Block.LAVA:
                _light_lava(floor, row, column)
        floor.blocks[row, column] = block
        floor.lit[row, column] |= style.default_light > 0

    floor.blocks[_random_tile(floor, Block.STONE.value, subkey(key, 7))] = Block.STONE  # it shows if there is none
    floor.blocks[_CENTRE, _CENTRE] = style.player_spawn
    _place_ladders(floor, style.valid_ladder + 0, skip(key, 8), style.ladder_down, style.ladder_up)
    light_torch(floor, _kept_on_map(floor.ladder_up[0]), _kept_on_map(floor.ladder_up[1]))


@helper
def _light_lava(floor: Floor, row: int, column: int) -> None:
    for lit_row in range(max(row - 1, 0), min(row + 2, SIZE)):
        for lit_column in range(max(column - 1, 0), min(column + 2, SIZE)):
            floor.lit[lit_row, lit_column] = True


@helper
def _kept_on_map(centre: int) -> int:
    """JAX moves a patch of light that would not fit: to the far side, if it would begin before the map."""
    return SIZE - 5 if centre < 4 else min(centre, SIZE - 5)


# ------------------------------------------------------------------------------------------------------- dungeons


@helper
def _generate_dungeon(floor: Floor, style: Any, key: Key) -> None:
    for row in range(SIZE):
        for column in range(SIZE):
            floor.blocks[row, column] = Block.WALL
            floor.lit[row, column] = True
    corners = _dig_rooms(floor, style, subkey(key, 1), child(key, 2))
    _dig_corridors(floor, corners, subkey(key, 2))
    floor.blocks[corners[0, 0] + 2, corners[0, 1] + 2] = style.special_block

    rare_key = subkey(key, 3)
    for tile in range(SIZE * SIZE):
        row, column = tile // SIZE, tile % SIZE
        block = floor.blocks[row, column]
        if block == Block.WALL and not _borders_a_room(floor, row, column):
            floor.blocks[row, column] = Block.DARKNESS
        elif uniform(rare_key, tile) < 0.1:
            if block == Block.WALL:
                floor.blocks[row, column] = Block.WALL_MOSS
            elif block == Block.PATH and floor.items[row, column] == Item.NONE:
                floor.blocks[row, column] = style.rare_path_replacement_block
    _place_ladders(floor, Block.PATH.value, skip(key, 4), True, True)


@helper
def _dig_rooms(floor: Floor, style: Any, key: Key, size_key: Key) -> np.ndarray:  # -> [rooms, 2] top left corners
    """Each begins in its own ninth of the map, and may reach over the edge."""
    corners = np.zeros((_NUM_ROOMS, 2), np.int64)
    vacant = np.ones(9)
    for room in range(_NUM_ROOMS):
        ninth = choice(subkey(key, 0), vacant)
        vacant[ninth] = 0
        top = corners[room, 0] = 16 * (ninth % 3) + randint(subkey(key, 1), 0, 0, 11)
        left = corners[room, 1] = 16 * (ninth // 3) + randint(subkey(key, 1), 1, 0, 11)
        height, width = randint(size_key, 2 * room, 5, 10), randint(size_key, 2 * room + 1, 5, 10)
        chest = _within_room(subkey(key, 2), height, width)
        fountain = _within_room(subkey(key, 3), height, width)
        has_fountain = uniform(child(skip(key, 3), 2), 0) > 0.5
        key = skip(key, 4)

        for down in range(min(height, SIZE - top)):
            for across in range(min(width, SIZE - left)):
                tile = top + down, left + across
                floor.blocks[tile] = Block.CHEST if (down, across) == chest else Block.PATH
                if has_fountain and (down, across) == fountain:
                    floor.blocks[tile] = style.fountain_block
                if down % (height - 1) == 0 and across % (width - 1) == 0:
                    floor.items[tile] = Item.TORCH
    return corners


@helper
def _within_room(key: Key, height: int, width: int) -> tuple[int, int]:
    return randint(key, 0, 1, height - 1), randint(key, 1, 1, width - 1)


@helper
def _dig_corridors(floor: Floor, corners: np.ndarray, key: Key) -> None:
    """From each room to one that is joined already: along a row, and then along a column."""
    joined = np.zeros(_NUM_ROOMS)
    joined[-1] = 1
    for room in range(_NUM_ROOMS):
        goal = choice(subkey(key, 0), joined)
        key = subkey(key, 1)
        joined[room] = 1
        row, column = corners[room, 0], corners[room, 1]
        while row != corners[goal, 0] or column != corners[goal, 1]:
            if column != corners[goal, 1]:
                column += np.sign(corners[goal, 1] - column)
            else:
                row += np.sign(corners[goal, 0] - row)
            if floor.blocks[row, column] == Block.WALL:
                floor.blocks[row, column] = Block.PATH


@helper
def _borders_a_room(floor: Floor, row: int, column: int) -> bool:
    for tile in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
        if inside(tile[0], tile[1]) and not Block.WALL <= floor.blocks[tile] <= Block.WALL_MOSS:  # or DARKNESS
            return True
    return False
