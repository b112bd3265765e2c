"""How animals and monsters move, attack, vanish and appear.

Dead ones keep their slots and wander on, harmlessly, because they can still hide others in the observation.
"""

import numpy as np
from craftax.craftax import constants

from envs.compiled import helper
from envs.craftax_port.combat import hurt_player, launch
from envs.craftax_port.keys import Key, pick, randint, skip, subkey, uniform
from envs.craftax_port.state import (
    BOSS_FLOOR,
    DIRECTIONS,
    FIRST_ENEMY_SHOT,
    FIRST_MELEE,
    FIRST_PASSIVE,
    FIRST_RANGED,
    KILLS_TO_CLEAR,
    MELEE,
    PASSIVE,
    RANGED,
    SIZE,
    SOLID,
    Achievement,
    Block,
    Mob,
    World,
    creature_at,
    daylight,
    free_slot,
    inside,
)

_AVOIDS = np.array(constants.MOB_TYPE_COLLISION_MAPPING, bool)  # [kind, group, (ground, water, lava)]
_HEALTHS = np.array(constants.MOB_TYPE_HEALTH_MAPPING)  # [kind, group]
_KINDS = np.array(constants.FLOOR_MOB_MAPPING)  # [level, group]
_SHOTS = np.array(constants.RANGED_MOB_TYPE_TO_PROJECTILE_TYPE_MAPPING)  # [kind]
_SPAWN_CHANCES = np.array(constants.FLOOR_MOB_SPAWN_CHANCE)  # [level, group], and then the melee's extra at night
_SLOTS = np.array([[FIRST_PASSIVE, FIRST_RANGED], [FIRST_MELEE, FIRST_PASSIVE], [FIRST_RANGED, FIRST_ENEMY_SHOT]])
_RANGE = 14  # from the player, within which creatures exist
_DEEP_THING = 5  # the ranged kind that lives in water

_LAND, _WATER, _GRAVES = range(3)
_HABITATS = np.zeros((3, len(Block)), bool)
_HABITATS[_LAND, [Block.GRASS, Block.PATH, Block.FIRE_GRASS, Block.ICE_GRASS]] = True
_HABITATS[_WATER, Block.WATER] = True
_HABITATS[_GRAVES, [Block.GRAVE, Block.GRAVE2, Block.GRAVE3]] = True

Offset = tuple[int, int]


@helper
def can_enter(world: World, row: int, column: int, kind: int, group: int) -> bool:
    floor = world.floors[world.level]
    if not inside(row, column) or (row, column) == (world.row, world.column):
        return False
    block = floor.blocks[row, column]
    surface = 1 if block == Block.WATER else 2 if block == Block.LAVA else 0
    return not (SOLID[block] or _AVOIDS[kind, group, surface]) and creature_at(floor, row, column) < 0


@helper
def move_creatures(world: World, key: Key) -> None:
    mobs = world.floors[world.level].mobs
    key = skip(key, 1)
    for slot in range(FIRST_MELEE, FIRST_PASSIVE):
        _move_melee(world, mobs[slot], key)
        key = subkey(key, 3)
    key = skip(key, 1)
    for slot in range(FIRST_PASSIVE, FIRST_RANGED):
        _walk(world, mobs[slot], PASSIVE, _random_step(subkey(key, 0), 8))  # the last four stand still
        key = skip(key, 1)
    key = skip(key, 1)
    for slot in range(FIRST_RANGED, FIRST_ENEMY_SHOT):
        _move_ranged(world, mobs[slot], key)
        key = skip(key, 3)


@helper
def _distance(world: World, mob: Mob) -> int:
    return abs(world.row - mob.row) + abs(world.column - mob.column)


@helper
def _random_step(key: Key, choices: int) -> Offset:
    direction = 1 + randint(key, 0, 0, choices)
    return DIRECTIONS[direction, 0], DIRECTIONS[direction, 1]


@helper
def _step_to_player(world: World, mob: Mob, key: Key) -> Offset:
    """Along the longer axis."""
    down, across = world.row - mob.row, world.column - mob.column
    is_vertical = pick(key, 2) == 0 if abs(down) == abs(across) else abs(down) > abs(across)
    return (np.sign(down), 0) if is_vertical else (0, np.sign(across))


@helper
def _walk(world: World, mob: Mob, group: int, step: Offset) -> None:
    is_pursuing = world.level == BOSS_FLOOR and group != PASSIVE
    stays = _distance(world, mob) < _RANGE or is_pursuing
    row, column = mob.row + step[0], mob.column + step[1]
    if can_enter(world, row, column, mob.kind, group):
        mob.row, mob.column = row, column
    mob.alive &= stays


@helper
def _move_melee(world: World, mob: Mob, key: Key) -> None:
    distance = _distance(world, mob)
    if mob.alive and distance == 1 and mob.cooldown <= 0:
        world.achieved[Achievement.WAKE_UP.value] |= world.sleeping
        hurt_player(world, mob.kind, MELEE, 3.5 if world.sleeping else 1.0)
        mob.cooldown = 5
        return
    mob.cooldown -= 1
    chases = (distance < 10 or world.level == BOSS_FLOOR) and uniform(subkey(key, 2), 0) < 0.75
    step = _step_to_player(world, mob, subkey(key, 1)) if chases else _random_step(subkey(key, 0), 4)
    _walk(world, mob, MELEE, step)


@helper
def _move_ranged(world: World, mob: Mob, key: Key) -> None:
    """It likes a distance of 4 or 5, and shoots from there or when it is cornered."""
    distance = _distance(world, mob)
    aim = _step_to_player(world, mob, subkey(key, 1))
    if 4 <= distance <= 5 or uniform(subkey(key, 2), 0) <= 0.85:
        step = _random_step(subkey(key, 0), 4)
    else:
        step = aim if distance > 5 else (-aim[0], -aim[1])

    is_cornered = distance < 4 and not can_enter(world, mob.row + step[0], mob.column + step[1], mob.kind, RANGED)
    if mob.alive and mob.cooldown <= 0 and (4 <= distance <= 5 or is_cornered):
        launch(world.floors[world.level], FIRST_ENEMY_SHOT, _SHOTS[mob.kind], (mob.row, mob.column), aim)
        mob.cooldown = 4
        return
    mob.cooldown -= 1
    _walk(world, mob, RANGED, step)


@helper
def spawn_creatures(world: World, key: Key) -> None:
    floor = world.floors[world.level]
    at_boss = world.level == BOSS_FLOOR
    for group in (PASSIVE, MELEE, RANGED):
        chance = _SPAWN_CHANCES[world.level, group]
        if group == MELEE:
            chance += _SPAWN_CHANCES[world.level, 3] * (1 - daylight(world)) ** 2
        if group != PASSIVE and floor.kills < KILLS_TO_CLEAR:
            chance *= 3
        if at_boss:  # monsters come in waves, each from another floor
            chance *= 1000 * (group != PASSIVE and world.wave_steps_left > 0)

        slot = free_slot(floor, _SLOTS[group, 0], _SLOTS[group, 1])
        mob = floor.mobs[max(slot, _SLOTS[group, 0])]
        mob.kind = _KINDS[world.boss_progress if at_boss and group != PASSIVE else world.level, group]
        if slot >= 0 and uniform(subkey(key, 0), 0) < chance:
            _spawn(world, mob, group, subkey(key, 1))
        key = skip(key, 2)


@helper
def _spawn(world: World, mob: Mob, group: int, key: Key) -> None:
    """On a free tile of its habitat, within a ring around the player."""
    floor = world.floors[world.level]
    habitat = _WATER if group == RANGED and mob.kind == _DEEP_THING else _LAND
    nearest, farthest = (3**2 if group == PASSIVE else 9**2) + 1, _RANGE**2 - 1  # squared
    if world.level == BOSS_FLOOR:
        habitat, nearest, farthest = _GRAVES, 0, 6**2

    tiles = np.empty((2 * _RANGE) ** 2, np.int64)
    count = 0
    for row in range(max(world.row - _RANGE + 1, 0), min(world.row + _RANGE, SIZE)):
        for column in range(max(world.column - _RANGE + 1, 0), min(world.column + _RANGE, SIZE)):
            in_ring = nearest <= (row - world.row) ** 2 + (column - world.column) ** 2 <= farthest
            if in_ring and _HABITATS[habitat, floor.blocks[row, column]] and creature_at(floor, row, column) < 0:
                tiles[count] = row * SIZE + column
                count += 1
    if count:
        mob.row, mob.column = divmod(tiles[pick(key, count)], SIZE)
        mob.health = _HEALTHS[mob.kind, group]
        mob.alive = True
