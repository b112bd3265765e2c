"""What each of the player's actions does."""

import numpy as np
from craftax.craftax import constants

from envs.compiled import helper
from envs.craftax_port.combat import launch, strike
from envs.craftax_port.creatures import can_enter
from envs.craftax_port.keys import Key, choice, pick, randint, subkey, uniform
from envs.craftax_port.state import (
    ARROWS,
    BOOKS,
    BOSS_FLOOR,
    BOW,
    COAL,
    DIAMOND,
    DIRECTIONS,
    FIRE,
    FIRST_PLAYER_SHOT,
    ICE,
    IRON,
    KILLS_TO_CLEAR,
    MELEE,
    PICKAXE,
    RUBY,
    SAPLING,
    SAPPHIRE,
    SOLID,
    STONE,
    SWORD,
    TORCHES,
    WAVE_STEPS,
    WOOD,
    Achievement,
    Action,
    Block,
    Item,
    Shot,
    World,
    block_at,
    creature_at,
    faced_tile,
    inside,
    is_boss_vulnerable,
    light_torch,
    max_need,
)

_NOTHING = -1
ARMOUR = -2  # a product that is not in the inventory


def _table(size: int, rows: dict[int, tuple[int, ...]]) -> np.ndarray:
    """An array with these rows, and _NOTHING in the others."""
    table = np.full((size, len(next(iter(rows.values())))), _NOTHING)
    table[list(rows)] = list(rows.values())
    return table


# A block: the pickaxe that it takes, what it leaves, and what it yields.
_MINING = _table(len(Block), {
    Block.TREE: (0, Block.GRASS, WOOD),
    Block.FIRE_TREE: (0, Block.FIRE_GRASS, WOOD),
    Block.ICE_SHRUB: (0, Block.ICE_GRASS, WOOD),
    Block.CRAFTING_TABLE: (0, Block.PATH, _NOTHING),
    Block.FURNACE: (0, Block.PATH, _NOTHING),
    Block.CHEST: (0, Block.PATH, _NOTHING),
    Block.RIPE_PLANT: (0, Block.PLANT, _NOTHING),
    Block.STONE: (1, Block.PATH, STONE),
    Block.STALAGMITE: (1, Block.PATH, STONE),
    Block.COAL: (1, Block.PATH, COAL),
    Block.IRON: (2, Block.PATH, IRON),
    Block.DIAMOND: (3, Block.PATH, DIAMOND),
    Block.SAPPHIRE: (4, Block.PATH, SAPPHIRE),
    Block.RUBY: (4, Block.PATH, RUBY),
})  # fmt: skip

# An action: the product, its level or amount, and its cost in wood, stone, coal, iron and diamonds.
RECIPES = _table(len(Action), {
    Action.MAKE_WOOD_PICKAXE: (PICKAXE, 1, 1, 0, 0, 0, 0),
    Action.MAKE_STONE_PICKAXE: (PICKAXE, 2, 1, 1, 0, 0, 0),
    Action.MAKE_IRON_PICKAXE: (PICKAXE, 3, 1, 1, 1, 1, 0),
    Action.MAKE_DIAMOND_PICKAXE: (PICKAXE, 4, 1, 0, 0, 0, 3),
    Action.MAKE_WOOD_SWORD: (SWORD, 1, 1, 0, 0, 0, 0),
    Action.MAKE_STONE_SWORD: (SWORD, 2, 1, 1, 0, 0, 0),
    Action.MAKE_IRON_SWORD: (SWORD, 3, 1, 1, 1, 1, 0),
    Action.MAKE_DIAMOND_SWORD: (SWORD, 4, 1, 0, 0, 0, 2),
    Action.MAKE_IRON_ARMOUR: (ARMOUR, 1, 0, 0, 3, 3, 0),
    Action.MAKE_DIAMOND_ARMOUR: (ARMOUR, 2, 0, 0, 0, 0, 3),
    Action.MAKE_ARROW: (ARROWS, 2, 1, 1, 0, 0, 0),
    Action.MAKE_TORCH: (TORCHES, 4, 1, 0, 1, 0, 0),
})  # fmt: skip

# An action: the block that it places, what that costs and how much of it, and the achievement.
PLACEMENTS = _table(len(Action), {
    Action.PLACE_STONE: (Block.STONE, STONE, 1, Achievement.PLACE_STONE),
    Action.PLACE_TABLE: (Block.CRAFTING_TABLE, WOOD, 2, Achievement.PLACE_TABLE),
    Action.PLACE_FURNACE: (Block.FURNACE, STONE, 1, Achievement.PLACE_FURNACE),
    Action.PLACE_PLANT: (Block.PLANT, SAPLING, 1, Achievement.PLACE_PLANT),
    Action.PLACE_TORCH: (_NOTHING, TORCHES, 1, Achievement.PLACE_TORCH),
})  # fmt: skip

_HOLDS_A_TORCH = np.array(constants.CAN_PLACE_ITEM_MAPPING)
_ORES = (COAL, IRON, DIAMOND, SAPPHIRE, RUBY)  # in a chest
_ORE_CHANCES = np.array([0.3, 0.3, 0.15, 0.125, 0.125])
_MOST_ORE = (3, 2, 1, 1, 1)
_TOOL_CHANCES = np.array([0.4, 0.3, 0.2, 0.1])  # of the levels from 1


@helper
def act(world: World, action: int, key: Key) -> None:
    """Sleeping and resting begin later in the step."""
    if Action.LEFT <= action <= Action.DOWN:
        _move(world, action)
    elif action == Action.DO:
        _interact(world, subkey(key, 0))
    elif RECIPES[action, 0] != _NOTHING:
        _craft(world, action)
    elif PLACEMENTS[action, 1] != _NOTHING:
        _place(world, action)
    elif action == Action.DESCEND or action == Action.ASCEND:
        _climb(world, action == Action.DESCEND)
    elif action == Action.SHOOT_ARROW:
        _shoot(world)
    elif action == Action.CAST_FIREBALL or action == Action.CAST_ICEBALL:
        _cast(world, action == Action.CAST_ICEBALL)
    elif Action.DRINK_POTION_RED <= action <= Action.DRINK_POTION_YELLOW:
        _drink_potion(world, action - Action.DRINK_POTION_RED)
    elif action == Action.READ_BOOK:
        _read(world, subkey(key, 1))
    elif action == Action.ENCHANT_SWORD or action == Action.ENCHANT_ARMOUR or action == Action.ENCHANT_BOW:
        _enchant(world, action, subkey(key, 2))
    elif Action.LEVEL_UP_DEXTERITY <= action <= Action.LEVEL_UP_INTELLIGENCE:
        _level_up(world, action)


@helper
def _move(world: World, action: int) -> None:
    world.facing = action
    row, column = faced_tile(world)
    if can_enter(world, row, column, 0, MELEE):  # where a zombie can
        world.row, world.column = row, column


@helper
def _climb(world: World, down: bool) -> None:
    floor = world.floors[world.level]
    item = floor.items[world.row, world.column]
    if down and item == Item.LADDER_DOWN and floor.kills >= KILLS_TO_CLEAR:
        world.level += 1
        world.row, world.column = world.floors[world.level].ladder_up
    elif not down and item == Item.LADDER_UP:
        world.level -= 1
        world.row, world.column = world.floors[world.level].ladder_down


@helper
def _interact(world: World, key: Key) -> None:
    floor = world.floors[world.level]
    row, column = faced_tile(world)
    block = block_at(floor, row, column)
    if not inside(row, column):
        floor.chest_opened |= block == Block.CHEST
        return
    if strike(world, row, column):
        return

    pickaxe, remains, material = _MINING[block]
    if remains != _NOTHING and world.inventory[PICKAXE] >= pickaxe:
        floor.blocks[row, column] = remains
        if material != _NOTHING:
            world.inventory[material] += 1

    if block == Block.GRASS:
        world.inventory[SAPLING] += uniform(subkey(key, 0), 0) < 0.1
    elif block == Block.WATER or block == Block.FOUNTAIN:
        world.drink = min(world.drink + 1, max_need(world))
        world.thirst = 0
        world.achieved[Achievement.COLLECT_DRINK.value] = True
    elif block == Block.RIPE_PLANT:
        _eat_plant(world, row, column)
    elif block == Block.CHEST:
        _loot(world, subkey(key, 1))
    elif block == Block.NECROMANCER and world.level == BOSS_FLOOR and is_boss_vulnerable(world):
        world.boss_progress += 1
        world.wave_steps_left = WAVE_STEPS
        world.achieved[Achievement.DAMAGE_NECROMANCER.value] = True


@helper
def _eat_plant(world: World, row: int, column: int) -> None:
    world.food = min(world.food + 4, max_need(world))
    world.hunger = 0
    world.achieved[Achievement.EAT_PLANT.value] = True
    for plant in range(world.num_plants):
        if world.plant_positions[plant, 0] == row and world.plant_positions[plant, 1] == column:
            world.plant_ages[plant] = 0


@helper
def _loot(world: World, key: Key) -> None:
    inventory = world.inventory
    if uniform(subkey(key, 0), 0) < 0.6:
        inventory[TORCHES] += randint(subkey(key, 1), 0, 4, 8)
    if uniform(subkey(key, 2), 0) < 0.6:
        ore = choice(subkey(key, 3), _ORE_CHANCES)
        inventory[_ORES[ore]] += randint(subkey(key, 4), 0, 1, _MOST_ORE[ore] + 1)
    if uniform(subkey(key, 5), 0) < 0.5:
        world.potions[randint(subkey(key, 6), 0, 0, 6)] += randint(subkey(key, 7), 0, 1, 3)
    if uniform(subkey(key, 8), 0) < 0.25:
        inventory[ARROWS] += randint(subkey(key, 9), 0, 1, 5)
    if uniform(subkey(key, 10), 0) < 0.2:
        is_sword = randint(subkey(key, 11), 0, 0, 2)
        tool = SWORD if is_sword else PICKAXE
        inventory[tool] = max(inventory[tool], 1 + choice(subkey(key, 12 + is_sword), _TOOL_CHANCES))

    floor = world.floors[world.level]
    if not floor.chest_opened and world.level == 1:
        inventory[BOW] = 1
    if not floor.chest_opened and 3 <= world.level <= 4:
        inventory[BOOKS] += 1
    floor.chest_opened = True
    world.achieved[Achievement.OPEN_CHEST.value] = True


@helper
def _is_beside(world: World, block: int) -> bool:
    floor = world.floors[world.level]
    for row in range(world.row - 1, world.row + 2):
        for column in range(world.column - 1, world.column + 2):
            if inside(row, column) and (row, column) != (world.row, world.column):  # noqa: SIM102
                if floor.blocks[row, column] == block:
                    return True
    return False


@helper
def _craft(world: World, action: int) -> None:
    inventory = world.inventory
    product, amount, costs = RECIPES[action, 0], RECIPES[action, 1], RECIPES[action, 2:]
    for material in range(len(costs)):
        if inventory[material] < costs[material]:
            return
    if not _is_beside(world, Block.CRAFTING_TABLE.value) or (
        costs[IRON] and not _is_beside(world, Block.FURNACE.value)
    ):
        return

    if product == ARMOUR:
        piece = 0
        while piece < 4 and world.armour[piece] >= amount:
            piece += 1
        if piece == 4:
            return
        world.armour[piece] = amount
        achievement = Achievement.MAKE_IRON_ARMOUR if amount == 1 else Achievement.MAKE_DIAMOND_ARMOUR
        world.achieved[achievement.value] = True
    elif product >= PICKAXE and inventory[product] < amount:
        inventory[product] = amount
    elif product < PICKAXE and inventory[product] < 99:
        inventory[product] += amount
    else:
        return
    for material in range(len(costs)):
        inventory[material] -= costs[material]


@helper
def _place(world: World, action: int) -> None:
    floor = world.floors[world.level]
    row, column = faced_tile(world)
    placed, material, cost, achievement = PLACEMENTS[action]
    if not inside(row, column) or creature_at(floor, row, column) >= 0 or world.inventory[material] < cost:
        return
    block = floor.blocks[row, column]
    fits = _HOLDS_A_TORCH[block] if material == TORCHES else not SOLID[block]
    fits &= floor.items[row, column] == Item.NONE and (material != SAPLING or block == Block.GRASS)
    if not (fits or (placed == Block.STONE and block == Block.WATER)):
        return

    world.inventory[material] -= cost
    world.achieved[achievement] = True
    if material == TORCHES:
        floor.items[row, column] = Item.TORCH
        light_torch(floor, row, column)
    else:
        floor.blocks[row, column] = placed
    if material == SAPLING and world.num_plants < len(world.plant_ages):  # any more never ripen
        world.plant_positions[world.num_plants, 0], world.plant_positions[world.num_plants, 1] = row, column
        world.num_plants += 1


@helper
def _fire(world: World, kind: int) -> bool:
    step = DIRECTIONS[world.facing, 0], DIRECTIONS[world.facing, 1]
    return launch(world.floors[world.level], FIRST_PLAYER_SHOT, kind, (world.row, world.column), step)


@helper
def _shoot(world: World) -> None:
    if world.inventory[BOW] and world.inventory[ARROWS] and _fire(world, Shot.ARROW2.value):
        world.inventory[ARROWS] -= 1
        world.achieved[Achievement.FIRE_BOW.value] = True


@helper
def _cast(world: World, is_ice: bool) -> None:
    kind = Shot.ICEBALL if is_ice else Shot.FIREBALL
    if world.spells[int(is_ice)] and world.mana >= 2 and _fire(world, kind.value):
        world.mana -= 2
        world.achieved[(Achievement.CAST_ICEBALL if is_ice else Achievement.CAST_FIREBALL).value] = True


@helper
def _drink_potion(world: World, colour: int) -> None:
    if not world.potions[colour]:
        return
    world.potions[colour] -= 1
    world.achieved[Achievement.DRINK_POTION.value] = True
    target, is_poison = divmod(world.potion_effects[colour], 2)
    change = -3 if is_poison else 8
    if target == 0:
        world.health += change
    elif target == 1:
        world.mana += change
    else:
        world.energy += change


@helper
def _read(world: World, key: Key) -> None:
    if not world.inventory[BOOKS]:
        return
    world.inventory[BOOKS] -= 1
    knows_fire, knows_ice = world.spells
    is_ice = not knows_ice and (knows_fire or pick(subkey(key, 0), 2) == 1)
    world.spells[int(is_ice)] = True
    world.achieved[(Achievement.LEARN_ICEBALL if is_ice else Achievement.LEARN_FIREBALL).value] = True


@helper
def _enchant(world: World, action: int, key: Key) -> None:
    row, column = faced_tile(world)
    table = block_at(world.floors[world.level], row, column)
    element, gem = (FIRE, RUBY) if table == Block.ENCHANTMENT_TABLE_FIRE else (ICE, SAPPHIRE)
    at_a_table = Block.ENCHANTMENT_TABLE_FIRE <= table <= Block.ENCHANTMENT_TABLE_ICE
    if not (at_a_table and world.inventory[gem] and world.mana >= 9):
        return

    if action == Action.ENCHANT_BOW and world.inventory[BOW]:
        world.bow_enchantment = element
    elif action == Action.ENCHANT_SWORD and world.inventory[SWORD]:
        world.sword_enchantment = element
        world.achieved[Achievement.ENCHANT_SWORD.value] = True
    elif action == Action.ENCHANT_ARMOUR and world.armour[0]:  # the first piece is made first
        _enchant_armour(world, element, subkey(key, 0))
    else:
        return
    world.inventory[gem] -= 1
    world.mana -= 9


@helper
def _enchant_armour(world: World, element: int, key: Key) -> None:
    """A plain piece, or failing that one of the other element."""
    pieces = world.armour_enchantments
    replaced = 0 if min(pieces[0], pieces[1], pieces[2], pieces[3]) == 0 else FIRE + ICE - element
    weights = np.zeros(4)
    for piece in range(4):
        weights[piece] = pieces[piece] == replaced
    pieces[choice(key, weights)] = element
    world.achieved[Achievement.ENCHANT_ARMOUR.value] = True


@helper
def _level_up(world: World, action: int) -> None:
    if not world.xp:
        return
    if action == Action.LEVEL_UP_DEXTERITY and world.dexterity < 5:
        world.dexterity += 1
    elif action == Action.LEVEL_UP_STRENGTH and world.strength < 5:
        world.strength += 1
    elif action == Action.LEVEL_UP_INTELLIGENCE and world.intelligence < 5:
        world.intelligence += 1
    else:
        return
    world.xp -= 1
