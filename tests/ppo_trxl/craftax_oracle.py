"""The numba port beside the `craftax` package: a state of the package as a record, and both playing in lockstep."""

from functools import cache

import jax
import numpy as np
from craftax.craftax.constants import FLOOR_MOB_MAPPING, LEVEL_ACHIEVEMENT_MAP

from envs.craftax_games import craftax_game
from envs.craftax_port.batch import reset_games, step_games
from envs.craftax_port.state import WORLD, Achievement
from envs.packed import Observation

GROUPS = "melee_mobs", "passive_mobs", "ranged_mobs", "mob_projectiles", "player_projectiles"
INVENTORY = (
    "wood", "stone", "coal", "iron", "diamond", "sapphire", "ruby", "sapling", "torches", "arrows", "books",
    "pickaxe", "sword", "bow",
)  # fmt: skip
RENAMED = dict(
    time="timestep", achieved="achievements", level="player_level", facing="player_direction",
    sleeping="is_sleeping", resting="is_resting", recovery="player_recover", mana_recovery="player_recover_mana",
    potion_effects="potion_mapping", spells="learned_spells", plant_positions="growing_plants_positions",
    plant_ages="growing_plants_age", wave_steps_left="boss_timesteps_to_spawn_this_round",
    **{name: name for name in ("sword_enchantment", "bow_enchantment", "armour_enchantments", "boss_progress")},
    **{name: f"player_{name}" for name in ("health", "food", "drink", "energy", "mana", "hunger", "thirst", "fatigue")},
    **{name: f"player_{name}" for name in ("xp", "dexterity", "strength", "intelligence")},
)  # fmt: skip


@cache
def package():
    """Its reset and its step, for one game."""
    env = craftax_game("Craftax-Symbolic-v1")
    return jax.jit(env.reset), jax.jit(env.step)


def as_record(state):
    world = np.zeros(1, WORLD)
    for ours, theirs in RENAMED.items():
        world[ours] = getattr(state, theirs)
    world["row"], world["column"] = state.player_position
    world["inventory"] = [getattr(state.inventory, name) for name in INVENTORY]
    world["potions"], world["armour"] = state.inventory.potions, state.inventory.armour
    world["num_plants"] = state.growing_plants_mask.sum()
    floors = world["floors"][0]
    floors["blocks"], floors["items"], floors["lit"] = state.map, state.item_map, state.light_map > 0.05
    floors["ladder_down"], floors["ladder_up"] = state.down_ladders, state.up_ladders
    floors["kills"], floors["chest_opened"] = state.monsters_killed, state.chests_opened
    mobs = jax.tree.map(lambda *groups: np.hstack(groups), *(getattr(state, name) for name in GROUPS))
    slots = floors["mobs"]
    slots["row"], slots["column"] = np.moveaxis(mobs.position, -1, 0)
    slots["kind"], slots["alive"], slots["cooldown"] = mobs.type_id, mobs.mask, mobs.attack_cooldown
    slots["health"] = mobs.health * mobs.mask
    steps = np.hstack([state.mob_projectile_directions, state.player_projectile_directions])
    slots["row_step"][:, 8:], slots["column_step"][:, 8:] = np.moveaxis(steps, -1, 0)
    return world


def differences(ours, theirs, path=""):
    """The names of the fields that differ. The health of a projectile or of a dead creature means nothing."""
    if ours.dtype.names is None:
        same = (ours == theirs).all() or (ours.dtype.kind == "f" and np.allclose(ours, theirs, 0, 1e-5))
        return [] if same else [path]
    if "cooldown" in ours.dtype.names:
        ours, theirs = ours.copy(), theirs.copy()
        for mobs in ours, theirs:
            mobs["health"] *= mobs["alive"] & (np.arange(14) < 8)
    return [found for name in ours.dtype.names for found in differences(ours[name], theirs[name], f"{path}/{name}")]


def _blank_observation():
    return Observation(np.zeros((1, 1028), np.uint8), np.zeros((1, 51), np.float32))


def flat(observation):
    return np.hstack([np.unpackbits(observation.bits[0], count=8217), observation.values[0]])


def reset(key):
    world, observation = np.zeros(1, WORLD), _blank_observation()
    reset_games(world, np.array([key]), np.ones(1, bool), *observation[:2])
    return world, flat(observation)


def step(world, key, action):
    """In place. Returns the observation, the reward, whether the game is over, and the achievements."""
    observation, outcomes = _blank_observation(), np.zeros((1, 2 + len(Achievement)), np.float32)
    step_games(world, np.array([key]), np.array([action], np.int32), *observation[:2], outcomes)
    return flat(observation), outcomes[0, 0], bool(outcomes[0, 1]), outcomes[0, 2:]


def play_on_port(state, rng, steps):
    """Returns the keys and actions of a game, and its achievements."""
    world, choose_action, moves = as_record(state), fighter(rng), []
    for key in rng.integers(2**32, size=(steps, 2), dtype=np.uint32):
        moves.append((key, choose_action(world[0])))
        _, _, is_over, achieved = step(world, *moves[-1])
        if is_over:
            break
    return moves, achieved > 0


def first_difference(state, moves):
    """Play both in lockstep. Returns the step on which they part, and in what, or None."""
    world = as_record(state)
    for time, (key, action) in enumerate(moves):
        theirs = jax.device_get(package()[1](key, state, np.int32(action)))
        observation, reward, is_over, achieved = step(world, key, action)
        state = theirs.state
        same = {
            "observation": np.allclose(observation, theirs.observation, 0, 1e-5),
            "reward": abs(reward - theirs.reward) < 1e-5,
            "end": is_over == theirs.terminated,
            "achievements": (achieved == state.achievements).all(),
        }
        if found := differences(world, as_record(state)) + [name for name in same if not same[name]]:
            return time, found
    return None


def scenario(state, level, rng):
    """A rich player on this floor, beside things to use and wounded creatures, so that random play meets every rule."""

    def some(high, size=()):
        return np.array(rng.integers(high, size=size), np.int32)

    blocks = state.map.copy()
    free = np.argwhere(np.isin(blocks[level], [2, 7, 25, 26]))
    edge = free[np.minimum(free, 47 - free).min(1).argmin()]
    places = [state.up_ladders[level], state.down_ladders[level], free[rng.integers(len(free))], edge]
    position = np.array([23, 24] if level == 8 else places[rng.integers(4)], np.int32)
    things = [2, 3, 4, 5, 8, 9, 10, 11, 11, 11, 12, 12, 14, 20, 21, 22, 23, 23, 23, 24, 28, 29, 30, 30, 31, 31]
    for row, column in np.clip(position + rng.integers(-2, 3, size=(10, 2)), 0, 47):
        if (row, column) != tuple(position) and blocks[level, row, column] != 32:
            blocks[level, row, column] = rng.choice(things)
    creatures, occupied = {}, state.mob_map.copy()
    nearest = free[np.abs(free - position).sum(1).argsort()[1:20]]
    for group, tile in zip((1, 0, 2), rng.permutation(nearest)[:3], strict=True):
        mobs = jax.tree.map(np.copy, getattr(state, GROUPS[len(creatures)]))
        occupied[level, *tile] = mobs.mask[level, 0] = level < 8 and blocks[level, *tile] in (2, 7, 25, 26)
        mobs.position[level, 0], mobs.health[level, 0] = tile, rng.choice([0.05, 3])
        mobs.type_id[level, 0] = FLOOR_MOB_MAPPING[level, group]
        creatures[GROUPS[len(creatures)]] = mobs
    plants = np.zeros((10, 2), np.int32)
    plants[0] = np.clip(position + np.array([0, 1]), 0, 47)
    num_plants = int(level == 0 and rng.random() < 0.7)

    achieved = (np.arange(67) == int(LEVEL_ACHIEVEMENT_MAP[level])) & (level > 0)
    counts = {name: np.int32(rng.choice([0, 1, 3, 6, 99])) for name in INVENTORY[:11]}
    tools = dict(
        pickaxe=some(5), sword=some(5), bow=some(2), armour=-np.sort(-some(3, 4) * some(2)), potions=some(2, 6)
    )
    dexterity, strength, intelligence = 1 + some(5, 3)
    return state.replace(
        map=blocks, mob_map=occupied, **creatures, achievements=achieved,
        player_level=level, player_position=position, timestep=some(300),
        inventory=state.inventory.replace(**counts, **tools), learned_spells=rng.random(2) < 0.5,
        player_dexterity=dexterity, player_strength=strength, player_intelligence=intelligence, player_xp=some(3),
        player_food=some(10), player_drink=some(10), player_energy=some(10), player_mana=np.int32(6 + 3 * intelligence),
        player_health=np.float32(8 + strength), monsters_killed=6 + some(4, 9),
        sword_enchantment=some(3), bow_enchantment=some(3), armour_enchantments=some(3, 4),
        growing_plants_positions=plants * num_plants, growing_plants_mask=np.arange(10) < num_plants,
        growing_plants_age=np.int32(595) * (np.arange(10) < num_plants),
        boss_progress=np.minimum(some(12), 7), boss_timesteps_to_spawn_this_round=some(3),
    )  # fmt: skip


def fighter(rng):
    """Half of the time it goes for the nearest creature, and otherwise it does anything, but seldom lies down."""
    weights = np.array([1, 3, 3, 3, 3, 10, 0.1, *[1] * 10, 0.1, *[1] * 25])

    def choose_action(world):
        floor = world["floors"][world["level"]]
        if floor["items"][world["row"], world["column"]] in (2, 3) and rng.random() < 0.3:  # a ladder
            return rng.choice([18, 19])
        mobs = floor["mobs"][:8]
        offsets = [(mob["row"] - world["row"], mob["column"] - world["column"]) for mob in mobs if mob["alive"]]
        if not offsets or rng.random() < 0.5:
            return rng.choice(43, p=weights / weights.sum())
        down, across = min(offsets, key=lambda offset: abs(offset[0]) + abs(offset[1]))
        towards = (3 + (down > 0)) if abs(down) > abs(across) else 1 + (across > 0)
        if world["facing"] != towards:
            return towards
        return 5 if abs(down) + abs(across) == 1 else rng.choice([towards, towards, 24, 26, 27])

    return choose_action
