"""The symbolic observation, already packed: 0/1 features for the tiles in view, and then the player's numbers."""

import numpy as np

from envs.compiled import helper
from envs.craftax_port.state import (
    BOOKS,
    BOW,
    KILLS_TO_CLEAR,
    NUM_SLOTS,
    PICKAXE,
    SWORD,
    Block,
    Item,
    World,
    daylight,
    inside,
    is_boss_vulnerable,
)

ROWS, COLUMNS = 9, 11

# A tile's 0/1 features: its block, its item, eight kinds in each of five groups of mobs, and whether it is lit.
FIRST_ITEM_FEATURE = len(Block)
FIRST_MOB_FEATURE = FIRST_ITEM_FEATURE + len(Item)
LIT_FEATURE = FIRST_MOB_FEATURE + 5 * 8
_GROUP_OF_SLOT = np.repeat(np.arange(5), [3, 3, 2, 3, 3])


@helper
def observe(world: World, bits: np.ndarray, values: np.ndarray) -> None:
    for byte in range(len(bits)):
        bits[byte] = 0
    _observe_tiles(world, bits)
    _observe_player(world, values)


@helper
def _set_feature(bits: np.ndarray, row: int, column: int, feature: int, is_set: bool) -> None:
    index = (row * COLUMNS + column) * (LIT_FEATURE + 1) + feature
    bit = 128 >> (index & 7)
    bits[index >> 3] = bits[index >> 3] | bit if is_set else bits[index >> 3] & ~bit


@helper
def _observe_tiles(world: World, bits: np.ndarray) -> None:
    floor = world.floors[world.level]
    top, left = world.row - ROWS // 2, world.column - COLUMNS // 2
    for row in range(ROWS):
        for column in range(COLUMNS):
            tile = top + row, left + column
            if inside(tile[0], tile[1]) and floor.lit[tile]:
                _set_feature(bits, row, column, floor.blocks[tile] + 0, True)
                _set_feature(bits, row, column, FIRST_ITEM_FEATURE + floor.items[tile], True)
                _set_feature(bits, row, column, LIT_FEATURE, True)

    # As in the package, a mob that is dead or out of view clears its feature, and a negative position wraps around.
    for slot in range(NUM_SLOTS):
        mob = floor.mobs[slot]
        row, column = mob.row - top, mob.column - left
        if -ROWS <= row < ROWS and -COLUMNS <= column < COLUMNS:
            is_seen = mob.alive and row >= 0 and column >= 0 and floor.lit[mob.row, mob.column]
            feature = FIRST_MOB_FEATURE + 8 * _GROUP_OF_SLOT[slot] + mob.kind
            _set_feature(bits, row % ROWS, column % COLUMNS, feature, is_seen)


@helper
def _observe_player(world: World, values: np.ndarray) -> None:
    inventory = world.inventory
    for entry in range(BOOKS):
        values[entry] = np.sqrt(inventory[entry]) / 10
    values[10] = inventory[BOOKS] / 2
    values[11] = inventory[PICKAXE] / 4
    values[12] = inventory[SWORD] / 4
    values[13] = world.sword_enchantment
    values[14] = world.bow_enchantment
    values[15] = inventory[BOW]
    for colour in range(6):
        values[16 + colour] = np.sqrt(world.potions[colour]) / 10
    values[22] = world.health / 10
    counts = world.food, world.drink, world.energy, world.mana
    for offset, count in enumerate((*counts, world.xp, world.dexterity, world.strength, world.intelligence)):
        values[23 + offset] = count / 10
    for offset in range(4):
        values[31 + offset] = world.facing == 1 + offset
        values[35 + offset] = world.armour[offset] / 2
        values[39 + offset] = world.armour_enchantments[offset]
    values[43] = daylight(world)
    values[44] = world.sleeping
    values[45] = world.resting
    values[46], values[47] = world.spells
    values[48] = world.level / 10
    values[49] = world.floors[world.level].kills >= KILLS_TO_CLEAR
    values[50] = is_boss_vulnerable(world)
