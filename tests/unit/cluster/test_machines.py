"""Cards, machine files and launchers."""

import json
from dataclasses import asdict

import pytest

import distgemm as dg
from distgemm.cluster.launcher import check_world, device_for, place_on_node
from distgemm.cluster.machine import H100_NODES, load_machine


@pytest.mark.parametrize(
    ("version", "supported", "peak"),
    [
        ((6, 1), "", 0),
        ((7, 0), "wmma fp16", 125),
        ((7, 5), "wmma fp16 int8 int4", 65),
        ((8, 0), "wmma fp16 bf16 tf32 fp64 int8 int4 sparsity", 312),
        ((8, 6), "wmma fp16 bf16 tf32 int8 int4 sparsity", 149.7),
        ((8, 9), "wmma fp16 bf16 tf32 fp8 int8 int4 sparsity transformer_engine", 362),
        ((9, 0), "wmma fp16 bf16 tf32 fp64 fp8 int8 sparsity transformer_engine", 989),
        ((10, 0), "wmma fp16 bf16 tf32 fp64 fp8 int8 sparsity transformer_engine", 2250),
        ((12, 0), "wmma fp16 bf16 tf32 fp8 int8 sparsity transformer_engine", 419),
    ],
)
def test_capabilities_match_the_data_sheets(version, supported, peak):
    card = dg.TensorCoreCapabilities.for_compute_capability(*version)
    assert {name.removesuffix("_supported") for name, value in asdict(card).items() if value is True} == {
        *supported.split()
    }
    assert card.peak_tflops == pytest.approx(peak, rel=0.01)


def test_a_machine_file_loads_and_damage_is_named(tmp_path):
    path = tmp_path / "machine.json"
    path.write_text(H100_NODES.to_json())
    assert load_machine(path) == H100_NODES and json.loads(path.read_text())["version"] == 2
    for change, message in [
        ({"version": 3}, "version 3"),
        ({"link_latency": -1}, "link_latency"),
        ({"gemm_rates": {}}, "fp8"),
    ]:
        path.write_text(json.dumps(json.loads(H100_NODES.to_json()) | change))
        with pytest.raises(dg.ArgumentError, match=message):
            load_machine(path)


def test_a_ranks_gpu_follows_its_place_on_its_node(monkeypatch):
    nodes = ["first", "first", "second", "second"]
    assert [device_for(place_on_node(nodes, rank, True)[0], 4) for rank in range(4)] == [0, 1, 0, 1]
    assert device_for(place_on_node(nodes, 1, True)[0], 1) == 0
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv("MPI_LOCALRANKID", "3")
    assert place_on_node(["first"], 0, is_whole_job=False)[0] == 3


def test_only_separate_one_rank_jobs_are_refused():
    with pytest.raises(dg.CommunicationError, match="--mpi"):
        check_world(1, {"SLURM_STEP_NUM_TASKS": "4"})
    check_world(1, {"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "4"})
    check_world(4, {"SLURM_STEP_NUM_TASKS": "4"})
