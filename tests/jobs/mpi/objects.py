"""Passes Python objects and arrays through mpi4py. Its stages are those of test-programs/mpi/ranks.h."""

import secrets
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

ring = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
assert ring.size > 1
left, right = (ring.rank - 1) % ring.size, (ring.rank + 1) % ring.size
token = ring.bcast(secrets.token_hex(8))


def say(word):
    if ring.rank == 0:
        with open("out", "a") as out:
            print(token, word, file=out)


def add(terms, sums, datatype):
    assert datatype == MPI.DOUBLE
    np.frombuffer(sums)[:] += np.frombuffer(terms)


addition = MPI.Op.Create(add, commute=True)


def work(stage):
    time.sleep(0.001 * ring.rank)
    assert ring.allgather({token: ring.rank}) == [{token: rank} for rank in range(ring.size)]
    total = np.arange(1000.0) + stage
    ring.Allreduce(MPI.IN_PLACE, total, addition)
    assert (total == ring.size * (np.arange(1000.0) + stage)).all()


def wait_at_gate(stage):
    """Works until the next stage begins, which gives True, or the job is to finish."""
    while True:
        finish, gate = ring.bcast((Path("finish").exists(), Path(f"gate{stage + 1}").exists()))
        if finish or gate:
            return gate
        work(stage)


stage, more = 0, True
while more:
    array = np.arange(50000) * ring.rank + stage
    pending = [ring.isend((token, stage), right, tag=1), ring.Isend(array, right, tag=2)]
    work(stage)
    say(stage)
    more = wait_at_gate(stage)
    got = np.empty_like(array)
    ring.Recv(got, left, tag=2)
    assert (got == np.arange(50000) * left + stage).all()
    assert ring.recv(tag=1) == (token, stage)
    MPI.Request.Waitall(pending)
    stage += 1
say("ok")
