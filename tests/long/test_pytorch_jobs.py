"""Programs that use PyTorch's launcher, compiler and distributed tensors."""

import pytest
from support.jobs import ROOT, python

pytest.importorskip("torch")


def test_torchrun_and_its_distributed_tensors(tmp_path):
    (tmp_path / "job.py").write_text("""
import pytest, torch, distgemm as dg
from mpi4py import MPI
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
a, b, stripes = torch.ones(1, 4), torch.ones(4, 1), {"a_layout": dg.Sharded("k"), "b_layout": dg.Sharded("k")}
with pytest.raises(dg.DistGemmError, match="mpirun or srun; launch/torch_distributed.py"):
    dg.matmul(a, b, **stripes)
assert dg.matmul(a, b) == dg.matmul(a, b, **stripes, comm=MPI.COMM_SELF) == 4
torch.distributed.init_process_group("gloo")
sharded = distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
for role in ("a", "out"):
    with pytest.raises(dg.UnsupportedError, match="DTensor"):
        dg.matmul(**{"a": torch.ones(4, 4), "b": torch.ones(4, 4), role: sharded})
torch.distributed.destroy_process_group()
""")
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29617"
    python(*launcher, tmp_path / "job.py", environment={"GLOO_SOCKET_IFNAME": "lo"})


def test_the_recipe_starts_torch_distributed_under_mpirun():
    environment = {"GLOO_SOCKET_IFNAME": "lo", "DISTGEMM_BACKEND": "cpu", "DISTGEMM_TRANSPORT": "mpi"}
    done = python(ROOT / "launch" / "torch_distributed.py", ranks=2, environment=environment)
    assert "agree on 2 ranks" in done.stdout


def test_calls_inside_torch_compile():
    code = """
import torch, distgemm as dg
torch.manual_seed(0)
a, b = torch.randint(-9, 10, (2, 12, 12)).double()

@torch.compile(backend="aot_eager")
def step(x):
    y = dg.matmul(2 * x, b, split="k") + 1
    with dg.plan(y, b, split="m") as plan:
        plan(y, b, out=y)
    return dg.redistribute(y - 1, dg.Replicated(), dg.Replicated())

for rows in range(1, 13):
    assert torch.equal(step(a[:rows]), (2 * a[:rows] @ b + 1) @ b - 1)
"""
    python("-c", code, ranks=2)
