"""Convolutions with fewer multiplications, by Toom and Cook's method (see Lavin and Gray 2016, arXiv:1509.09308).

A convolution is a product of polynomials. Evaluate both at enough points, multiply the values, and interpolate:
m inputs and r taps then take m + r - 1 multiplications instead of m r. In two dimensions the gain is squared.
"""

import numpy as np

__all__ = ["transforms"]

_MAX_POINTS = 7  # with more, interpolation loses too many digits in float32


def _evaluation(points: int, coefficients: int) -> np.ndarray:
    """Polynomials in homogeneous form, at points spread over a half circle, which is well conditioned."""
    angle, power = np.pi * np.arange(points)[:, None] / points, np.arange(coefficients)
    return np.sin(angle) ** power * np.cos(angle) ** power[::-1]


def transforms(size: int, taps: int, padding: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Matrices for which `back @ ((signal @ x) * (kernel @ w))` is a network's 1-D convolution of x with w."""
    signal, kernel, back = [], [], []
    for tile in np.array_split(np.arange(size), -(-size // (_MAX_POINTS + 1 - taps))):
        points = len(tile) + taps - 1
        signal.append(_evaluation(points, len(tile)) @ np.eye(size)[tile])
        kernel.append(_evaluation(points, taps)[:, ::-1])  # networks do not flip their kernels
        back.append(np.eye(size + taps - 1)[:, tile[0] : tile[0] + points] @ np.linalg.inv(_evaluation(points, points)))
    return np.vstack(signal), np.vstack(kernel), np.hstack(back)[taps - 1 - padding : size + padding]
