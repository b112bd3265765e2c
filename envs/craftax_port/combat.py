"""Damage, and the projectiles that carry it. A damage or a defence is physical, fire and ice.

Health is reckoned in float32, as the package does: whether a fifth blow of 1.8 kills depends on the rounding.
"""

from typing import Any

import numpy as np
from craftax.craftax import constants
from numpy import float32

from envs.compiled import helper
from envs.craftax_port.state import (
    BOSS_FLOOR,
    FIRE,
    FIRST_ENEMY_SHOT,
    FIRST_PASSIVE,
    FIRST_PLAYER_SHOT,
    FIRST_RANGED,
    ICE,
    MELEE,
    NUM_SLOTS,
    PASSIVE,
    PROJECTILE,
    RANGED,
    SIZE,
    SOLID,
    SWORD,
    Block,
    Floor,
    Mob,
    Shot,
    World,
    block_at,
    creature_at,
    free_slot,
    inside,
    max_need,
)

Damage = tuple[Any, Any, Any]

_DAMAGES = np.array(constants.MOB_TYPE_DAMAGE_MAPPING)  # [kind, group, 3]
_DEFENCES = np.array(constants.MOB_TYPE_DEFENSE_MAPPING)  # [kind, group, 3]
_KILL_ACHIEVEMENTS = np.array(constants.MOB_ACHIEVEMENT_MAP)  # [group, kind]
_SWORD_DAMAGES = np.array([1, 2, 3, 5, 8], float32)
_ONE = float32(1)


@helper
def _after_defence(damage: Damage, defence: Damage) -> Any:
    return (_ONE - defence[0]) * damage[0] + (_ONE - defence[1]) * damage[1] + (_ONE - defence[2]) * damage[2]


@helper
def _bonus(per_level: float, attribute: int) -> Any:
    return _ONE + float32(per_level) * float32(attribute - 1)


@helper
def hurt_player(world: World, kind: int, group: int, factor: float) -> None:
    physical = fire = ice = float32(0)
    for piece in range(4):
        physical += float32(0.1 * world.armour[piece])
        fire += float32(0.2 * (world.armour_enchantments[piece] == FIRE))
        ice += float32(0.2 * (world.armour_enchantments[piece] == ICE))
    scale = float32(1.5 * factor if world.level == BOSS_FLOOR else factor)
    damage = scale * _DAMAGES[kind, group, 0], scale * _DAMAGES[kind, group, 1], scale * _DAMAGES[kind, group, 2]
    world.health -= _after_defence(damage, (physical, fire, ice))
    world.sleeping = world.resting = False


@helper
def _hurt_creature(world: World, row: int, column: int, damage: Damage, by_hand: bool) -> bool:
    """Returns whether there was one. Only an animal that is killed by hand gets eaten."""
    floor = world.floors[world.level]
    slot = creature_at(floor, row, column)
    if slot < 0:
        return False
    mob = floor.mobs[slot]
    group = MELEE if slot < FIRST_PASSIVE else PASSIVE if slot < FIRST_RANGED else RANGED
    defence = _DEFENCES[mob.kind, group, 0], _DEFENCES[mob.kind, group, 1], _DEFENCES[mob.kind, group, 2]
    mob.health -= _after_defence(damage, defence)
    mob.alive = mob.health > 0
    if not mob.alive and (by_hand or group != PASSIVE):
        world.achieved[_KILL_ACHIEVEMENTS[group, mob.kind]] = True
        if group == PASSIVE:
            world.food = min(world.food + 6, max_need(world))
            world.hunger = 0
        else:
            floor.kills += 1
    return True


@helper
def strike(world: World, row: int, column: int) -> bool:
    base = _SWORD_DAMAGES[world.inventory[SWORD]]
    magic = base * float32(0.5) * _bonus(0.05, world.intelligence)
    fire = magic * float32(world.sword_enchantment == FIRE)
    ice = magic * float32(world.sword_enchantment == ICE)
    return _hurt_creature(world, row, column, (base * _bonus(0.25, world.strength), fire, ice), True)


@helper
def launch(floor: Floor, first_slot: int, kind: int, start: tuple[int, int], step: tuple[int, int]) -> bool:
    """Returns whether one of the three slots was free."""
    slot = free_slot(floor, first_slot, first_slot + 3)
    if slot >= 0:
        shot = floor.mobs[slot]
        shot.alive = True
        shot.kind = kind
        shot.row, shot.column = start
        shot.row_step, shot.column_step = step
    return slot >= 0


@helper
def move_projectiles(world: World) -> None:
    """Spent ones fly on, because they can still hide others in the observation."""
    floor = world.floors[world.level]
    for slot in range(FIRST_ENEMY_SHOT, NUM_SLOTS):
        shot = floor.mobs[slot]
        row, column = shot.row + shot.row_step, shot.column + shot.column_step
        if shot.alive:
            stopped = not inside(row, column) or SOLID[floor.blocks[row, column]]
            if slot < FIRST_PLAYER_SHOT:
                stopped |= _enemy_shot_hits(world, shot, row, column)
            else:
                stopped |= _player_shot_hits(world, shot, row, column)
            shot.alive = not stopped
        shot.row, shot.column = row, column


@helper
def _enemy_shot_hits(world: World, shot: Mob, row: int, column: int) -> bool:
    floor = world.floors[world.level]
    block = block_at(floor, row, column)
    if Block.CRAFTING_TABLE <= block <= Block.FURNACE and max(row, column) < SIZE:
        floor.blocks[row, column] = Block.PATH
    player = world.row, world.column
    if player == (shot.row, shot.column) or player == (row, column):
        hurt_player(world, shot.kind, PROJECTILE, 1.0)
        return True
    return creature_at(floor, row, column) >= 0


@helper
def _player_shot_hits(world: World, shot: Mob, row: int, column: int) -> bool:
    physical, fire, ice = _DAMAGES[shot.kind, PROJECTILE]
    if shot.kind == Shot.ARROW2:
        fire = physical * float32(0.5 * (world.bow_enchantment == FIRE))
        ice = physical * float32(0.5 * (world.bow_enchantment == ICE))
        scale = _bonus(0.2, world.dexterity)
    else:
        scale = _bonus(0.5, world.intelligence)
    damage = scale * physical, scale * fire, scale * ice
    hit_on_its_tile = _hurt_creature(world, shot.row + 0, shot.column + 0, damage, False)
    return hit_on_its_tile or _hurt_creature(world, row, column, damage, False)
