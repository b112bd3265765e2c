"""Invalid-action masks for Craftax-Symbolic-v1, from the observation alone.

An action is invalid if the observation shows that it would do nothing. Moving, waiting and the general action are valid
whenever the player is awake. A dark tile counts as holding whatever an action needs.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs.craftax_port import state, view
from envs.craftax_port.actions import ARMOUR, PLACEMENTS, RECIPES
from envs.craftax_port.state import Action, Block, Item
from envs.jax_env import Wrapper
from envs.packed import Observation, unpack

_TILES = (view.ROWS, view.COLUMNS, view.LIT_FEATURE + 1)


def valid_actions(observation: Any) -> jax.Array:  # [8268] -> [43] bool
    """The mask for one of the game's own observations."""
    tiles, values = jnp.split(jnp.asarray(observation), [math.prod(_TILES)])
    around = tiles.reshape(_TILES)[3:6, 4:7] > 0  # the player's tile and its neighbours
    around |= ~around[..., view.LIT_FEATURE, None]
    facing = values[31:35] > 0
    faced = (around[(1, 1, 0, 2), (0, 2, 1, 1)] & facing[:, None]).any(0)
    beside = around.any((0, 1))
    item_below = around[1, 1, view.FIRST_ITEM_FEATURE :]

    # Undo the scaling of envs/craftax_port/view.py.
    owned = jnp.hstack([(10 * values[:10]) ** 2, values[10:13] * np.array([2, 4, 4]), values[15]]).round()
    health = 10 * values[22]
    _, _, energy, mana, xp, dexterity, strength, intelligence = (10 * values[23:31]).round()
    armour = 2 * values[35:39]
    sleeping, resting, knows_fire, knows_ice, _, is_cleared = values[44:50] > 0

    can_enchant = (mana >= 9) & (
        faced[Block.ENCHANTMENT_TABLE_FIRE] & (owned[state.RUBY] > 0)
        | faced[Block.ENCHANTMENT_TABLE_ICE] & (owned[state.SAPPHIRE] > 0)
    )
    valid = {
        Action.SLEEP: energy < 7 + 2 * dexterity,
        Action.REST: health < 8 + strength - 1e-4,
        Action.DESCEND: item_below[Item.LADDER_DOWN] & is_cleared,
        Action.ASCEND: item_below[Item.LADDER_UP],
        Action.SHOOT_ARROW: (owned[state.BOW] > 0) & (owned[state.ARROWS] > 0),
        Action.CAST_FIREBALL: knows_fire & (mana >= 2),
        Action.CAST_ICEBALL: knows_ice & (mana >= 2),
        Action.READ_BOOK: owned[state.BOOKS] > 0,
        Action.ENCHANT_SWORD: can_enchant & (owned[state.SWORD] > 0),
        Action.ENCHANT_BOW: can_enchant & (owned[state.BOW] > 0),
        Action.ENCHANT_ARMOUR: can_enchant & armour.any(),
        Action.LEVEL_UP_DEXTERITY: (xp > 0) & (dexterity < 5),
        Action.LEVEL_UP_STRENGTH: (xp > 0) & (strength < 5),
        Action.LEVEL_UP_INTELLIGENCE: (xp > 0) & (intelligence < 5),
        **{Action.DRINK_POTION_RED + colour: values[16 + colour] > 0 for colour in range(6)},
    }
    for action, (product, amount, *costs) in enumerate(RECIPES):
        if amount > 0:
            present = armour.min() if product == ARMOUR else owned[product]
            is_needed = present < (99 if product in (state.ARROWS, state.TORCHES) else amount)
            has_place = beside[Block.CRAFTING_TABLE] & (beside[Block.FURNACE] | (costs[state.IRON] == 0))
            valid[action] = is_needed & has_place & (owned[: len(costs)] >= np.array(costs)).all()
    for action, (_, material, cost, _) in enumerate(PLACEMENTS):
        if cost > 0:
            has_place = faced[Block.GRASS] if material == state.SAPLING else (faced[: len(Block)] & ~state.SOLID).any()
            valid[action] = has_place & (owned[material] >= cost)

    mask = jnp.stack([valid.get(action, jnp.bool_(True)) for action in range(len(Action))])
    return jnp.where(sleeping | resting, np.arange(len(Action)) == Action.NOOP, mask)


class MaskedCraftax(Wrapper):
    """The package's game or the port, with a mask in each observation."""

    @property
    def has_action_mask(self) -> bool:
        return True

    def add(self, observation: Observation) -> Observation:
        return observation._replace(action_mask=jax.vmap(valid_actions)(unpack(observation, self.num_bits)))

    def remove(self, observation: Observation) -> Observation:
        return observation._replace(action_mask=None)
