"""A random contraction in the simulator, checked against NumPy and against its predicted cost."""

from dataclasses import replace

import numpy as np

import distgemm as dg
from distgemm.cluster.machine import CPU_CORES, H100_NODES
from distgemm.compiler.cost.schedules import price
from distgemm.compiler.schedule.search import choose
from distgemm.compiler.target import Target
from distgemm.problem.subscripts import Contraction, parse
from support.contractions import random_einsum, random_values, scrambled
from support.pieces import ALL_KINDS, piece, pieces, random_layouts
from support.simulator import simulate


def contraction_of(text, *shapes):
    inputs, output, text = parse(text, tuple(map(len, shapes)))
    return Contraction(inputs[0], (*inputs, None)[1], output, text)


def layouts_for(random, term, shape, ranks, kinds):
    if not shape:
        return [dg.Replicated()] * ranks
    is_strided = len(shape) > 1 and len(set(term)) == len(term)
    return random_layouts(random, shape, ranks, [kind for kind in kinds if is_strided or kind != "cyclic"])


def run_einsum(seed, ranks, has_device, limit=None, emulated=False, **sizes):
    random = np.random.default_rng(seed)
    text, shapes = random_einsum(random, 1 if seed % 5 == 4 else 2, **sizes)
    types = ["float64", "float32", "complex128"] + ["float16", "int8"] * (not emulated)
    dtype, contraction = str(random.choice(types)), contraction_of(text, *shapes)
    whole = [random_values(random, shape, dtype) for shape in shapes]
    alpha, beta = random.choice([1, 1, 2, 0], p=[0.4, 0.3, 0.27, 0.03]).item(), random.choice([0, 0, 3]).item()
    result_type = {"int8": "int32", "float16": "float32"}.get(dtype, dtype)
    sums = np.einsum(text, *(each.astype(result_type) for each in whole))
    old = random_values(random, sums.shape, result_type)

    options = dg.MatmulOptions(compute_type="emulated" if emulated else None)
    everyone = [{"contraction": contraction, "alpha": alpha, "beta": beta, "options": options} for _ in range(ranks)]
    arrays = [*whole, np.ones((), dtype)][:2]
    for role, term, array in zip(
        ("a", "b", "out"), (contraction.a, contraction.b or "", contraction.out), [*arrays, old]
    ):
        kinds = [kind for kind in ALL_KINDS if kind != "partial" or role == "out" or not emulated]
        layouts = layouts_for(random, term, array.shape, ranks, kinds)
        for given, layout, own in zip(everyone, layouts, pieces(array, layouts, random)):
            given[role] = own if own is None else scrambled(random, np.asarray(own).astype(array.dtype))
            given[f"{role}_layout"] = layout
    for given in everyone if beta else ():
        given["c"] = given["out"]

    target = Target(H100_NODES if has_device else CPU_CORES, np.arange(ranks) // 4, limit or 1 << 40)

    def make_schedule(problem):
        schedule = choose(problem, target).schedule
        steps = tuple(int(random.choice([1, 1, 1, 1, 2, 3])) for _ in schedule.steps)
        overlap = has_device and random.random() < 0.8
        return schedule if limit or seed % 3 == 0 else replace(schedule, steps=steps, overlap=overlap)

    problem, schedule, finished = simulate(everyone, make_schedule, random, has_device, limit)
    due, outs = np.asarray(alpha * sums + beta * old), [given["out"] for given in everyone]
    if isinstance(layouts[0], dg.Partial):
        np.testing.assert_array_equal(sum(outs), due, text)
    for rank, layout in enumerate(layouts) if not isinstance(layouts[0], dg.Partial) else ():
        np.testing.assert_array_equal(outs[rank], piece(due, layout, rank, ranks), text)
    cost = price(problem, schedule, target, exact=True)
    assert [rank.program.bytes_received for rank in finished] == cost.received.tolist(), text
    assert all(rank.moving_bytes <= bound for rank, bound in zip(finished, cost.workspace)), text
    return finished
