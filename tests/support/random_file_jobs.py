"""Run under mpirun in an empty folder: seeded `run` commands with every kind of shape, format, layout and flag."""

import contextlib
import io
import json
import random
import sys

import h5py
import numpy as np
from mpi4py import MPI

from distgemm.cli import main
from distgemm.comm.team import Team
from distgemm.outofcore import job as engine
from distgemm.outofcore import product as file_product
from distgemm.outofcore import verification

TEAM = Team(MPI.COMM_WORLD, 120)
LAYOUTS = ["replicated", f"root:{TEAM.size - 1}", "sharded:-1", "sharded:-2", "partial", "block-cyclic:auto:2x3"]


def save(chance, name, array):
    kind, array = chance.choice(["npy", "npy", "npz", "h5"]), array.copy(order=chance.choice("CF"))
    array = array.astype(array.dtype.newbyteorder(chance.choice("==>")))
    if TEAM.rank == 0 and kind == "h5":
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset("x", data=array, chunks=tuple(min(extent, 4) for extent in array.shape))
    elif TEAM.rank == 0:
        (np.save if kind == "npy" else np.savez_compressed)(name, array)
    return f"{name}.{kind}"


def one_job(seed):
    chance, values = random.Random(seed), np.random.default_rng(seed)
    m, n, k = (chance.choice([1, 2, 7, 19]) for _ in range(3))
    batch, dtype = chance.choice([(), (), (3,), (2, 3)]), chance.choice(["f8", "f4", "c16"])

    def draw(*shape):
        array = values.integers(-9, 9, shape) + 1j * values.integers(-9, 9, shape)
        return (array if dtype == "c16" else array.real).astype(dtype)

    def some_of(shape):
        return tuple(chance.choice([extent, extent, 1]) for extent in shape)[chance.randint(0, len(shape)) :]

    a, b, flags = draw(*some_of(batch), m, k), draw(*some_of(batch), k, n), ["--verify", "--json"]
    due, files = a @ b, []
    for role, array in (("a", a), ("b", b)):
        op = chance.choice("NTC")
        array = array if op == "N" else (array.conj() if op == "C" else array).swapaxes(-1, -2)
        files += [save(chance, role, array), f"--trans-{role}={op}"]
    for flag, shape in (("a-scale", chance.choice([(m,), (m, 1)])), ("b-scale", (n,)), ("bias", (n,))):
        if chance.random() < 0.3:
            vector = draw(*shape)
            flags += f"--{flag}", save(chance, flag, vector)
            due = due + vector if flag == "bias" else due * (vector.reshape(m, 1) if flag == "a-scale" else vector)
    if chance.random() < 0.5:
        c = draw(*(some_of(due.shape) or due.shape))
        flags += "--c", save(chance, "c", c), "--beta", "-2"
        due = due - 2 * c
    flags += [f"--{role}-layout={chance.choice(LAYOUTS)}" for role in ("a", "b", "out") if chance.random() < 0.3]
    flags += f"--out-order={chance.choice('CF')}", f"--split={chance.choice(['auto', 'auto', 'm', 'n', 'k'])}"

    # Small arrays take the paths of large ones, and of ranks that do not share a page cache.
    part, steps = ([chance.choice([2, 8, 64]) for _ in range(5)] for _ in range(2))
    file_product.economic_part = lambda result, *_: tuple(map(min, result, part))
    verification._steps = lambda extents: tuple(map(min, extents, steps))
    file_product.FileProduct._shares_cache = chance.random() < 0.5
    engine._LOADED_BYTES = chance.choice([0, 1 << 20])
    TEAM.allgather_checked(lambda: None)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main(["run", files[0], files[2], files[1], files[3], "-o", "d.npy", *flags])
    assert status == 0, (seed, files, flags)
    if TEAM.rank == 0:
        np.testing.assert_array_equal(np.load("d.npy"), due, f"seed {seed}: {files} {flags}", strict=True)
        assert json.loads(out.getvalue())["verified"]


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        one_job(number)
    TEAM.close()
