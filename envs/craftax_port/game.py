"""One step of the game, with the player's needs and the reward."""

import numpy as np
from craftax.craftax import constants

from envs.compiled import helper
from envs.craftax_port import state
from envs.craftax_port.actions import act
from envs.craftax_port.combat import move_projectiles
from envs.craftax_port.creatures import move_creatures, spawn_creatures
from envs.craftax_port.keys import Key, subkey
from envs.craftax_port.state import BOSS_FLOOR, Achievement, Action, Block, World, max_health, max_need

_POINTS = np.array(constants.ACHIEVEMENT_REWARD_MAP)
_FLOOR_ACHIEVEMENTS = np.array(constants.LEVEL_ACHIEVEMENT_MAP)
_RIPE_AGE = 600

# Achievements for owning something, however it was got: the entry of the inventory, and how much of it.
_POSSESSIONS = np.array([
    (Achievement.COLLECT_WOOD, state.WOOD, 1),
    (Achievement.COLLECT_STONE, state.STONE, 1),
    (Achievement.COLLECT_COAL, state.COAL, 1),
    (Achievement.COLLECT_IRON, state.IRON, 1),
    (Achievement.COLLECT_DIAMOND, state.DIAMOND, 1),
    (Achievement.COLLECT_SAPPHIRE, state.SAPPHIRE, 1),
    (Achievement.COLLECT_RUBY, state.RUBY, 1),
    (Achievement.COLLECT_SAPLING, state.SAPLING, 1),
    (Achievement.MAKE_TORCH, state.TORCHES, 1),
    (Achievement.MAKE_ARROW, state.ARROWS, 1),
    (Achievement.FIND_BOW, state.BOW, 1),
    *(
        (Achievement[f"MAKE_{material}_{tool}"], getattr(state, tool), level)
        for level, material in enumerate(["WOOD", "STONE", "IRON", "DIAMOND"], start=1)
        for tool in ["PICKAXE", "SWORD"]
    ),
])  # fmt: skip


@helper
def play_step(world: World, action: int, key: Key) -> float:
    """Returns the reward."""
    points, health = _points(world), world.health
    if world.sleeping or world.resting:
        action = Action.NOOP.value

    act(world, action, key)
    world.wave_steps_left -= world.level == BOSS_FLOOR
    move_creatures(world, subkey(key, 3))
    move_projectiles(world)
    spawn_creatures(world, subkey(key, 4))
    _grow_plants(world)
    _sleep_or_rest(world, action)
    _wear_down(world)
    _recover(world)
    _keep_within_limits(world)
    _award_achievements(world)
    world.time += 1
    return _points(world) - points + 0.1 * (world.health - health)


@helper
def is_over(world: World) -> bool:
    return world.health <= 0 or world.boss_progress >= BOSS_FLOOR


@helper
def _points(world: World) -> int:
    total = 0
    for achievement in range(len(_POINTS)):
        total += _POINTS[achievement] * world.achieved[achievement]
    return total


@helper
def _grow_plants(world: World) -> None:
    for plant in range(world.num_plants):
        world.plant_ages[plant] += 1
        if world.plant_ages[plant] >= _RIPE_AGE:
            world.floors[0].blocks[world.plant_positions[plant, 0], world.plant_positions[plant, 1]] = Block.RIPE_PLANT


@helper
def _sleep_or_rest(world: World, action: int) -> None:
    is_tired = world.energy < max_need(world)
    world.achieved[Achievement.WAKE_UP.value] |= world.sleeping and not is_tired
    world.sleeping = (world.sleeping or action == Action.SLEEP) and is_tired
    can_heal = world.health < max_health(world) and world.food > 0 and world.drink > 0
    world.resting = (world.resting or action == Action.REST) and can_heal


@helper
def _wear_down(world: World) -> None:
    """Hunger, thirst and fatigue. They cost nothing on the boss's floor."""
    loss = int(world.level != BOSS_FLOOR)
    rate = 1 - 0.125 * (world.dexterity - 1)
    world.hunger += rate / 2 if world.sleeping else rate
    if world.hunger > 25:
        world.food, world.hunger = max(world.food - loss, 0), 0
    world.thirst += rate / 2 if world.sleeping else rate
    if world.thirst > 20:
        world.drink, world.thirst = max(world.drink - loss, 0), 0
    world.fatigue = min(world.fatigue - 1, 0) if world.sleeping else world.fatigue + rate
    if world.fatigue > 30:
        world.energy, world.fatigue = max(world.energy - loss, 0), 0
    if world.fatigue < -10:
        world.energy, world.fatigue = world.energy + 1, 0


@helper
def _recover(world: World) -> None:
    if world.food > 0 and world.drink > 0 and (world.energy > 0 or world.sleeping):
        world.recovery += 2 if world.sleeping else 1
    elif world.level != BOSS_FLOOR:
        world.recovery -= 0.5 if world.sleeping else 1
    if world.recovery > 25:
        world.health, world.recovery = world.health + 1, 0
    if world.recovery < -15:
        world.health, world.recovery = world.health - 1, 0

    world.mana_recovery += 2 if world.sleeping else 1
    world.mana_recovery *= 1 + 0.25 * (world.intelligence - 1)
    if world.mana_recovery > 30:
        world.mana, world.mana_recovery = world.mana + 1, 0


@helper
def _keep_within_limits(world: World) -> None:
    for counts in (world.inventory[:], world.potions[:]):
        for entry in range(len(counts)):
            counts[entry] = min(counts[entry], 99)
    world.health = min(max(world.health, 0), max_health(world))
    world.energy = min(max(world.energy, 0), max_need(world))
    world.mana = min(max(world.mana, 0), 6 + 3 * world.intelligence)


@helper
def _award_achievements(world: World) -> None:
    for achievement, entry, amount in _POSSESSIONS:
        world.achieved[achievement] |= world.inventory[entry] >= amount
    if world.level > 0 and not world.achieved[_FLOOR_ACHIEVEMENTS[world.level]]:
        world.achieved[_FLOOR_ACHIEVEMENTS[world.level]] = True
        world.xp += 1
    world.achieved[Achievement.DEFEAT_NECROMANCER.value] |= world.boss_progress >= BOSS_FLOOR
