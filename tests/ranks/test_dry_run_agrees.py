"""`distgemm plan` and a live plan choose alike."""

import numpy as np
import pytest

import distgemm as dg
from distgemm.cluster.machine import load_machine, save_machine
from distgemm.diagnostics.generated import GeneratedProduct
from distgemm.problem.call import checked_settings
from distgemm.problem.elements import element_type

pytestmark = pytest.mark.mpi
LIMIT = 24 << 20


def random_product(seed, ranks):
    random = np.random.default_rng(seed)
    batch = [int(random.integers(2, 400))] * (seed % 3 == 0)
    extents = (*batch, *np.exp(random.uniform(1, 3.4 if batch else 7.2, 3)).astype(int).tolist())

    def layout(axes):
        cyclic = [] if batch else [dg.BlockCyclic((ranks, 1), (32, 32))]
        return random.choice([dg.Replicated(), *map(dg.Sharded, [*axes, *["batch"] * len(batch)]), *cyclic])

    options = dg.MatmulOptions(transpose_a=bool(random.integers(2)))
    settings = checked_settings(layout("mk"), layout("kn"), None, layout("mn"), options, "auto")
    return GeneratedProduct(extents, element_type(str(random.choice(["float16", "float64", "complex64"]))), settings)


def choices(explanation):
    return [line for line in explanation.splitlines() if line.split(" ")[0] in ("grid", "steps", "kernel")]


def test_grid_steps_and_kernel(world, tmp_path):
    path = tmp_path / "machine.json"
    save_machine(world.context._dispatcher.planner.machine, path)
    with dg.Context(machine=path, memory_limit=LIMIT, backend=world.context.backend) as context:
        for seed in range(16):
            product = random_product(seed, world.size)
            a, b = (world.put(shard.array) for shard in product.random_inputs(world.rank, world.size).values())
            keywords = {name: getattr(product.settings, name) for name in ("a_layout", "b_layout", "out_layout")}
            with dg.plan(a, b, options=product.settings.options, comm=context, **keywords) as plan:
                live = world.gather(choices(plan.explain()))[0]
            dry = product.dry_run(world.size, load_machine(path), LIMIT)
            assert choices(dry.explain(1)) == live and len(live) == 3, product
