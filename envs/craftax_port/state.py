"""One game as a NumPy record, and what all its rules ask of it. Names and tables come from the `craftax` package.

Checkpoints hold these records as bytes, so their layout must not change.
"""

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from craftax.craftax import constants

from envs.compiled import helper

# Records of the types below.
World: TypeAlias = Any
Floor: TypeAlias = Any
Mob: TypeAlias = Any


def _as_integers(name: str, enum: Any) -> Any:
    return IntEnum(name, {member.name: member.value for member in enum})


Achievement = _as_integers("Achievement", constants.Achievement)
Action = _as_integers("Action", constants.Action)
Block = _as_integers("Block", constants.BlockType)
Item = _as_integers("Item", constants.ItemType)
Shot = _as_integers("Shot", constants.ProjectileType)

# The entries of the inventory, in the order of the observation. A pickaxe or a sword is a level from 0 to 4.
WOOD, STONE, COAL, IRON, DIAMOND, SAPPHIRE, RUBY, SAPLING, TORCHES, ARROWS, BOOKS, PICKAXE, SWORD, BOW = range(14)
PASSIVE, MELEE, RANGED, PROJECTILE = range(4)  # the groups of mobs, as in the package's tables
FIRE, ICE = 1, 2  # enchantments; also the entries of a damage, after the physical one

SIZE = 48
NUM_FLOORS = 9
BOSS_FLOOR = 8
KILLS_TO_CLEAR = constants.MONSTERS_KILLED_TO_CLEAR_LEVEL
WAVE_STEPS = constants.BOSS_FIGHT_SPAWN_TURNS
DIRECTIONS = np.array(constants.DIRECTIONS)  # by action; after the four moves come zeros
SOLID = np.array(constants.SOLID_BLOCK_MAPPING)

# A floor has a fixed number of slots for each group. They are in the order of the observation.
FIRST_MELEE, FIRST_PASSIVE, FIRST_RANGED, FIRST_ENEMY_SHOT, FIRST_PLAYER_SHOT, NUM_SLOTS = 0, 3, 6, 8, 11, 14


def _record(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


MOB = _record(
    row="i4", column="i4", kind="i4", health="f4", cooldown="i4", alive="?",
    row_step="i4", column_step="i4",  # of a projectile
)  # fmt: skip
FLOOR = _record(
    blocks=("u1", (SIZE, SIZE)), items=("u1", (SIZE, SIZE)), lit=("u1", (SIZE, SIZE)),
    mobs=(MOB, NUM_SLOTS), ladder_down=("i4", 2), ladder_up=("i4", 2), kills="i4", chest_opened="?",
)  # fmt: skip
WORLD = _record(
    floors=(FLOOR, NUM_FLOORS), time="i4", achieved=("u1", len(Achievement)),
    level="i4", row="i4", column="i4", facing="i4", sleeping="?", resting="?",
    health="f4", food="i4", drink="i4", energy="i4", mana="i4",
    recovery="f4", hunger="f4", thirst="f4", fatigue="f4", mana_recovery="f4",  # each counts up to a change above
    xp="i4", dexterity="i4", strength="i4", intelligence="i4",
    inventory=("i4", 14), potions=("i4", 6), potion_effects=("i4", 6), armour=("i4", 4), spells=("u1", 2),
    sword_enchantment="i4", bow_enchantment="i4", armour_enchantments=("i4", 4),
    num_plants="i4", plant_positions=("i4", (10, 2)), plant_ages=("i4", 10),
    boss_progress="i4", wave_steps_left="i4",
)  # fmt: skip


@helper
def inside(row: int, column: int) -> bool:
    return 0 <= row < SIZE and 0 <= column < SIZE


@helper
def block_at(floor: Floor, row: int, column: int) -> int:
    """One step off the map, this reads what JAX does: the far side for -1, and the edge for SIZE."""
    return floor.blocks[min(row, SIZE - 1), min(column, SIZE - 1)]


@helper
def faced_tile(world: World) -> tuple[int, int]:
    return world.row + DIRECTIONS[world.facing, 0], world.column + DIRECTIONS[world.facing, 1]


@helper
def creature_at(floor: Floor, row: int, column: int) -> int:
    """The slot of the living creature on a tile, or -1."""
    for slot in range(FIRST_ENEMY_SHOT):
        mob = floor.mobs[slot]
        if mob.alive and mob.row == row and mob.column == column:
            return slot
    return -1


@helper
def free_slot(floor: Floor, first: int, end: int) -> int:
    for slot in range(first, end):
        if not floor.mobs[slot].alive:
            return slot
    return -1


@helper
def is_boss_vulnerable(world: World) -> bool:
    for slot in range(FIRST_ENEMY_SHOT):
        is_monster = not FIRST_PASSIVE <= slot < FIRST_RANGED
        if is_monster and world.floors[world.level].mobs[slot].alive:
            return False
    return world.wave_steps_left <= 0


@helper
def max_health(world: World) -> int:
    return 8 + world.strength


@helper
def max_need(world: World) -> int:
    """The most food, drink or energy."""
    return 7 + 2 * world.dexterity


@helper
def daylight(world: World) -> float:
    phase = world.time / 300 % 1 + 0.3
    return 1 - abs(np.cos(np.pi * phase)) ** 3.0


@helper
def light_torch(floor: Floor, row: int, column: int) -> None:
    for lit_row in range(row - 4, row + 5):
        for lit_column in range(column - 4, column + 5):
            if inside(lit_row, lit_column) and (lit_row - row) ** 2 + (lit_column - column) ** 2 < 25:
                floor.lit[lit_row, lit_column] = True
