"""Heat spreads over a large grid, for ever."""

import numpy as np

axis = np.linspace(0, 20, 4000)
grid = np.outer(np.sin(axis), np.cos(axis)) + np.random.default_rng(1).normal(0, 1e-3, (4000, 4000))
while True:
    grid = grid + 0.1 * (
        np.roll(grid, 1, 0) + np.roll(grid, -1, 0) + np.roll(grid, 1, 1) + np.roll(grid, -1, 1) - 4 * grid
    )
