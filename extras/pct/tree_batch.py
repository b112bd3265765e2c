"""The storage of a batch of trees: one row for each node, and the indices that pad the rows into tables.

Shapes: B trees, R nodes of all trees together, L most nodes in a tree, C most leaves in a tree.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.torch_tools import upload
from envs.packing.simulator import Nodes


class TreeBatch(NamedTuple):
    """Where the nodes of B trees of different sizes lie.

    Padding would distort K-FAC's statistics, so the linear layers work on R packed rows. First come the placed boxes
    of all trees, then all leaves, then the current boxes (items). Attention and the softmax need padded tables,
    [B, L] and [B, C]. Here tree 0 has one box and one leaf, and tree 1 has one box and two leaves:

        row            0     1     2     3     4     5     6
        node          box   box   leaf  leaf  leaf  item  item
        tree_of_row    0     1     0     1     1     0     1
        slot_of_row    0     4     1     5     6     2     7

                  node_rows      its slots      leaf_rows
        tree 0    0  2  5  .     0  1  2  3     2  .          (. is padding)
        tree 1    1  3  4  6     4  5  6  7     3  4
    """

    tree_of_row: Tensor  # [R]
    slot_of_row: Tensor  # [R] a row's index in the flattened `node_rows`
    num_nodes: Tensor  # [B]
    node_rows: Tensor  # [B, L]
    node_mask: Tensor  # [B, L] False for padding
    leaf_rows: Tensor  # [B, C]
    leaf_mask: Tensor  # [B, C] False for padding

    def pad(self, x: Tensor) -> Tensor:  # [R, ...] -> [B, L, ...]
        return _take_rows(x, self.node_rows)

    def unpad(self, x: Tensor) -> Tensor:  # [B, L, ...] -> [R, ...]
        return _take_rows(x.flatten(0, 1), self.slot_of_row)

    def pad_leaves(self, x: Tensor) -> Tensor:  # [R, ...] -> [B, C, ...]
        return _take_rows(x, self.leaf_rows)


def batch_trees(nodes: Nodes, device: torch.device) -> TreeBatch:
    trees = np.arange(len(nodes.items))  # [B]
    tree_of_box = trees.repeat(nodes.num_boxes)
    tree_of_leaf = trees.repeat(nodes.num_leaves)
    tree_of_row = np.concatenate([tree_of_box, tree_of_leaf, trees])
    rows_by_tree = np.argsort(tree_of_row, kind="stable")  # 0 2 5 1 3 4 6 in the example

    num_nodes = nodes.num_boxes + nodes.num_leaves + 1
    node_rows, node_mask = _pad_per_tree(rows_by_tree, num_nodes)
    slot_of_row = np.empty_like(tree_of_row)
    slot_of_row[rows_by_tree] = np.flatnonzero(node_mask)

    rows_of_leaves = len(nodes.boxes) + np.arange(len(nodes.leaves))  # 2 3 4 in the example
    leaf_rows, leaf_mask = _pad_per_tree(rows_of_leaves, nodes.num_leaves)
    arrays = [tree_of_row, slot_of_row, num_nodes, node_rows, node_mask, leaf_rows, leaf_mask]
    return TreeBatch(*upload(arrays, device))


def _pad_per_tree(values: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `values` by these lengths [B] into a zero-padded table [B, max length]. Returns it and its mask."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    table = np.zeros(mask.shape, np.int64)
    table[mask] = values
    return table, mask


def _take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], with a quicker backward pass."""
    return x.index_select(0, rows.ravel()).unflatten(0, rows.shape)
