"""Two threads iterate on matrices in NumPy; every step depends on all before it."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def evolve(matrix, chance):
    for _ in range(4):
        rough = np.fft.fft2(matrix, norm="ortho").real + chance.standard_normal(matrix.shape)
        matrix = np.tanh(rough @ np.linalg.qr(rough)[0])
    return matrix


chances = [np.random.default_rng(seed) for seed in range(2)]
matrices = [np.eye(160)] * 2
with ThreadPoolExecutor(2) as pool:
    for step in range(40):
        matrices = list(pool.map(evolve, matrices, chances))
        print(step, hashlib.sha256(np.stack(matrices)).hexdigest()[:16], flush=True)
    sys.stdin.read()
