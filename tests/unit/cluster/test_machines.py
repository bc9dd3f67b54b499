"""Cards, machine files and launchers."""

import json
from dataclasses import asdict

import pytest
from support.jobs import ROOT

import distgemm as dg
from distgemm.cluster.cards import CARDS, PRESETS, DeviceFacts, card_of
from distgemm.cluster.launcher import check_world, device_for, place_on_node
from distgemm.cluster.machine import CPU_CORES, H100_NODES, find_machine, load_machine, machine_of, preset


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
        ({"link_latency": 0}, "link_latency"),
        ({"transfer_overhead": -1}, "transfer_overhead"),
        ({"transport": "ucx"}, "transport"),
        ({"backend": "cpu"}, "transport"),
        ({"gemm_rates": {}}, "fp8"),
    ]:
        path.write_text(json.dumps(json.loads(H100_NODES.to_json()) | change))
        with pytest.raises(dg.ArgumentError, match=message):
            load_machine(path)


def test_version_1_gets_the_entries_that_it_lacks(tmp_path):
    added = "transport", "switch_bandwidth", "transfer_overhead"
    old = {key: value for key, value in json.loads(H100_NODES.to_json()).items() if key not in added}
    (path := tmp_path / "machine.json").write_text(json.dumps(old | {"version": 1}))
    assert [getattr(load_machine(path), key) for key in added] == ["nccl", 0, H100_NODES.transfer_overhead]
    path.write_text(json.dumps(old))
    with pytest.raises(dg.ArgumentError, match="missing or unknown entries: switch_bandwidth"):
        load_machine(path)


def test_the_manual_lists_every_key_and_preset():
    manual = (ROOT / "docs" / "command-line.md").read_text()
    assert [name for name in (*H100_NODES.entries, *H100_NODES.gemm_rates, *PRESETS) if f"`{name}`" not in manual] == []


def test_a_file_wins_over_a_preset_but_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a100").write_text(CPU_CORES.to_json())
    (tmp_path / "h100").mkdir()
    assert (find_machine("a100"), find_machine("h100"), find_machine("B200")) == (CPU_CORES, H100_NODES, preset("b200"))
    with pytest.raises(dg.ArgumentError, match=r"v100, .*h100, .*b200"):
        find_machine("h300")


@pytest.mark.parametrize(
    ("name", "float64", "float16", "gigabytes"),
    [("v100", 7.8, 125, 32), ("a100", 19.5, 312, 80), ("l40s", 1.43, 362, 48), ("b200", 37, 2250, 180)],
)
def test_presets_are_a_little_below_the_data_sheets(name, float64, float16, gigabytes):
    machine = preset(name)
    assert 0.7 < machine.gemm_rates["float64"] / 1e12 / float64 < 1
    assert 0.7 < machine.gemm_rates["float16"] / 1e12 / float16 < 1
    assert machine.memory_bytes == gigabytes * 1e9


def test_every_row_has_every_rate():
    assert all(rate > 0 for card in CARDS for rate in machine_of(card).gemm_rates.values())


@pytest.mark.parametrize(
    ("device", "float64", "bandwidth", "link"),
    [
        (("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98, 85e9, 2.619, 5120, 2), 67, 3350, 390),
        (("NVIDIA H100 PCIe", (9, 0), 114, 1.755, 85e9, 1.593, 5120, 2), 51, 2000, 26),
        (("NVIDIA H200", (9, 0), 132, 1.98, 150e9, 3.201, 6016, 2), 67, 4800, 390),
        (("NVIDIA GH200 480GB", (9, 0), 132, 1.98, 102e9, 2.619, 6144, 2), 67, 4000, 390),
        (("NVIDIA A100-PCIE-40GB", (8, 0), 108, 1.41, 42e9, 1.215, 5120, 2), 19.5, 1555, 26),
        (("NVIDIA L40S", (8, 9), 142, 2.52, 48e9, 9.001, 384, 64), 1.43, 864, 26),
        # These have no row, and are held against their data sheets.
        (("NVIDIA L4", (8, 9), 58, 2.04, 24e9, 6.251, 192, 64), 0.47, 300, 26),
        (("NVIDIA A30", (8, 0), 56, 1.44, 25e9, 1.215, 3072, 2), 10.3, 933, 26),
        (("Tesla P100-PCIE-16GB", (6, 0), 56, 1.329, 17e9, 0.715, 4096, 2), 4.7, 732, 26),
    ],
)
def test_a_device_finds_its_row_or_gets_figures_from_its_attributes(device, float64, bandwidth, link):
    card = card_of(DeviceFacts(*device))
    assert (card.peaks.float64, card.memory_bandwidth) == pytest.approx((float64, bandwidth), rel=0.02)
    assert (card.name, card.sm_count, card.node.link_bandwidth) == (device[0], device[2], link)
    machine = machine_of(card)
    assert machine.memory_bytes == pytest.approx(device[4]) and min(machine.gemm_rates.values()) > 0


@pytest.mark.gpu
def test_the_live_card_has_plausible_attributes():
    import cupy

    from distgemm.backends.cuda.card import current_card

    card = current_card().spec
    assert card.memory_gb * 1e9 == pytest.approx(cupy.cuda.Device().mem_info[1], rel=0.02)
    assert 100 < card.memory_bandwidth < 30000 and 0 < card.peaks.float64 <= card.peaks.float32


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
