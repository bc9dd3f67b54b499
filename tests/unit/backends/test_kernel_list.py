"""The list of kernels, as the planner reads it without a GPU."""

import json
from dataclasses import replace
from math import prod

import numpy as np
import pytest
from support.jobs import ROOT

import distgemm as dg
from distgemm.backends import kernel_list
from distgemm.backends.cuda.cublaslt.rules import cublas_rules
from distgemm.backends.cuda.cublaslt.signature import signature
from distgemm.backends.cuda.entries.deep import DeepEntry
from distgemm.backends.cuda.entries.small import SmallEntry
from distgemm.backends.protocols import KernelConfig
from distgemm.cluster.cards import H100, typical_card
from distgemm.cluster.machine import H100_NODES, load_machine, machine_of, preset
from distgemm.compiler.cost.products import product_seconds
from distgemm.compiler.dry_run import dry_run, imagined_calls
from distgemm.compiler.legalize.legalizer import legalize
from distgemm.compiler.legalize.packing import packing_seconds
from distgemm.ir.operations import Multiply, Queue
from distgemm.ir.program import Instruction, Program
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.call import ArraySpec, ByRole, Call, ScalarKinds, checked_settings
from distgemm.problem.precision import resolve_precision
from distgemm.problem.refs import Ref

A100 = machine_of(typical_card((8, 0)))


def planned(type_, batch, m, n, k, machine=H100_NODES, limit=None, ranks=1, **options):
    settings = checked_settings(*[dg.Replicated()] * 2, None, dg.Replicated(), dg.MatmulOptions(**options), "auto")
    arrays = {"a": ((batch, m, k), type_), "b": ((batch, k, n), type_)}
    return dry_run(imagined_calls(arrays, settings, ScalarKinds(), ranks, True), machine, limit)


def legalized(product, workspace, limit, steps=1):
    """The products that an H100 runs for so many steps of it, and their rules."""
    options = dg.MatmulOptions()
    precision = resolve_precision(product.a.type, product.b.type, None, options)
    rules = kernel_list.rules_for(H100_NODES, KernelConfig(precision, options, {}, workspace))
    lowered = Program(0, [Instruction(product, Queue.COMPUTE, "")] * steps, {})
    program = legalize(lowered, rules, limit, workspace, dg.MemoryLimitError, {})
    return [each.operation for each in program.instructions if isinstance(each.operation, Multiply)], rules


@pytest.mark.parametrize(
    ("type_", "extents", "kernel", "microseconds"),
    [
        (el.FLOAT64, (115200, 8, 8, 8), "small", 62),
        (el.COMPLEX128, (64, 70, 70, 12288), "deep", 842),
        (el.COMPLEX64, (64, 70, 70, 12288), "deep", 929),
        (el.BFLOAT16, (45037, 64, 24, 80), "cublaslt", 272),
        (el.FLOAT64, (1, 8192, 8192, 8192), "emulated", 15000),
        (el.FLOAT64, (1, 4096, 4096, 4096), "cublaslt", 2500),
        (el.FLOAT64, (1, 4, 4, 1 << 24), "skinny", 350),
        (el.FLOAT64, (1, 1 << 24, 4, 4), "tall", 370),
        (el.FLOAT64, (8000, 65, 65, 65), "mid", 340),
        (el.BFLOAT16, (1, 8191, 8191, 8191), "cublaslt", 1739),
    ],
)
def test_the_dry_run_names_the_fastest_kernel_and_its_time_on_an_h100(type_, extents, kernel, microseconds):
    run = planned(type_, *extents)
    assert run.stats.kernel == kernel
    assert 1 / 1.5 < run.choice.cost.seconds * 1e6 / microseconds < 1.5


@pytest.mark.parametrize("type_", el.BLAS_TYPES)
def test_a_batch_of_small_cubes_goes_to_the_small_kernel(type_):
    assert {planned(type_, 30000, n, n, n).stats.kernel for n in range(2, 33)} == {"small"}


@pytest.mark.parametrize("workspace", [0, 1 << 16, 32 << 20])
@pytest.mark.parametrize(("type_", "width"), [(el.COMPLEX64, 24), (el.COMPLEX64, 48), (el.COMPLEX128, 61)])
def test_a_long_k_is_never_left_to_a_few_blocks(monkeypatch, type_, width, workspace):
    """VᴴW of column-major blocks, whose last part of k cuBLASLt does not take as it lies."""
    monkeypatch.setattr(kernel_list, "OWN_KERNELS", [DeepEntry])
    k = 1_000_003
    a = Ref("a", type_, View.dense((1, width, k)), conjugated=True)
    b, d = Ref("b", type_, View.dense((1, k, width), (0, 2, 1))), Ref("out", type_, View.dense((1, width, width)))
    products, rules = legalized(Multiply(a, b, d), workspace, 1 << 34)
    blocks = [each.extents[0] for each in products if rules.kernel_name(each) == "deep"]
    assert sum(each.extents[0] * each.extents[-1] for each in products) == k
    assert bool(blocks) == (workspace > 1 << 16) and all(each > H100.sm_count / 2 for each in blocks)


@pytest.mark.parametrize("card", ["h100", "h200", "gh200"])
def test_hundreds_of_short_parts_of_k_are_not_worth_adding_up(card):
    """On an H200 `deep` takes 144 us over it, and cuBLASLt 69."""
    assert planned(el.COMPLEX128, 1, 40, 64, 48**3, preset(card)).stats.kernel == "cublaslt"


def conjugated_product(k, accumulate=False):
    """cuBLASLt takes it only once a factor is packed, and `deep` as it lies, on one SM."""
    a = Ref("a", el.COMPLEX128, View.dense((1, 48, k)), conjugated=True)
    b, d = Ref("b", el.COMPLEX128, View.dense((1, k, 48))), Ref("out", el.COMPLEX128, View.dense((1, 48, 48)))
    return Multiply(a, b, d, accumulate=accumulate)


@pytest.mark.parametrize(("k", "steps"), [(20_000_000, 1), (200_000, 200)])
@pytest.mark.parametrize(("limit", "accumulate"), [(0, False), (1 << 18, False), (1 << 16, True)])
def test_a_slow_kernel_that_needs_less_packing_spares_a_refusal(limit, accumulate, k, steps):
    products, rules = legalized(conjugated_product(k, accumulate), 0, limit, steps)
    assert [(each.extents, rules.kernel_name(each)) for each in products] == [((1, 48, 48, k), "deep")] * steps


@pytest.mark.parametrize(("k", "steps", "limit"), [(2_000_000, 1, 4 << 20), (200_000, 300, 100 << 20)])
def test_hundreds_of_packed_tiles_come_before_a_slow_kernel(k, steps, limit):
    products, rules = legalized(conjugated_product(k), 0, limit, steps)
    assert len(products) > 500 and {rules.kernel_name(each) for each in products} == {"cublaslt"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type_", el.BLAS_TYPES)
@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_an_empty_tile_is_priced_without_a_warning(type_, ranks):
    for m, n, k in [(48, 48, 130_003), (1, 1, 1 << 20), (0, 0, 1 << 20), (1 << 20, 3, 2), (1 << 20, 0, 0)]:
        run = planned(type_, 1, m, n, k, ranks=ranks)
        assert 0 <= run.choice.cost.seconds < 1


def test_many_tiles_that_fold_are_not_taken_for_too_many():
    batch = 1 << 20
    a = Ref("a", el.BFLOAT16, View.dense((batch, 2, 40), (2, 1, 0)))
    b = Ref("b", el.BFLOAT16, View.dense((1, 40, 1096)).broadcast((batch, 40, 1096)))
    products, _ = legalized(Multiply(a, b, Ref("out", el.BFLOAT16, View.dense((batch, 2, 1096)))), 1 << 17, 1 << 20)
    assert len(products) > 256 and sum(prod(each.extents[:2]) for each in products) == 2 * batch


def with_shared_a(type_, batch, m, n, k, b_order, d_order):
    """The product, and its dry run on an H100."""
    shared = View.dense((1, m, k)).broadcast((batch, m, k))
    views = {"a": shared, "b": View.dense((batch, k, n), b_order), "out": View.dense((batch, m, n), d_order)}
    specs = ByRole(**{role: ArraySpec(type_.name, type_.size, view, device=0) for role, view in views.items()})
    settings = checked_settings(*[dg.Replicated()] * 2, None, dg.Replicated(), dg.MatmulOptions(), "auto")
    run = dry_run([Call(settings, specs, ScalarKinds())], H100_NODES, None)
    return Multiply(*(Ref(role, type_, view) for role, view in views.items())), run


@pytest.mark.parametrize(
    ("type_", "extents", "b_order", "d_order", "copied"),
    [
        (el.BFLOAT16, (1975, 200, 2, 536), (0, 1, 2), (0, 2, 1), 1975 * 2 * 536),
        (el.FLOAT32, (396, 281, 3, 1752), (0, 2, 1), (0, 1, 2), 396 * 281 * 3),
        (el.FLOAT32, (396, 281, 3, 1752), (0, 2, 1), (0, 2, 1), 0),
    ],
    ids=["packs B", "copies D", "copies nothing"],
)
def test_a_batch_is_priced_as_the_gemm_and_the_copy_that_it_becomes(type_, extents, b_order, d_order, copied):
    product, run = with_shared_a(type_, *extents, b_order, d_order)
    (folded,), rules = legalized(product, 0, 1 << 34)
    copying = packing_seconds(copied * type_.size, H100_NODES) if copied else 0
    assert folded.extents[0] == 1
    assert run.choice.cost.seconds == pytest.approx(rules.product_seconds(folded) + copying, rel=0.02)


@pytest.mark.parametrize("orders", [((0, 1, 2), (0, 2, 1)), ((0, 2, 1), (0, 1, 2))])
def test_many_tiles_that_fold_are_priced_as_each_alone(orders):
    problem = with_shared_a(el.FLOAT32, 999, 281, 3, 1752, *orders)[1].problem
    lengths = (2 ** np.random.default_rng(0).uniform(-1, [[12], [10], [4], [12]], (4, 200))).astype(np.int64)
    alone = [product_seconds(problem, H100_NODES, column[:, None])[0] for column in lengths.T]
    np.testing.assert_allclose(product_seconds(problem, H100_NODES, lengths), alone, rtol=1e-12)


def test_the_dry_run_follows_the_card_and_the_options():
    assert planned(el.COMPLEX128, 64, 70, 70, 12288, A100).stats.kernel == "cublaslt"
    assert planned(el.FLOAT64, 115200, 8, 8, 8, algo="algo0").stats.kernel == "cublaslt"
    assert [kernel_list.default_workspace(each) >> 20 for each in (A100, H100_NODES)] == [4, 32]
    with pytest.raises(dg.UnsupportedError, match="TF32"):
        planned(el.FLOAT32, 1, 9, 9, 9, machine_of(typical_card((7, 0))), compute_type="32f_fast_tf32")


def test_emulation_is_the_default_only_of_blocking_calls_with_room(monkeypatch):
    cube = el.COMPLEX128, 1, 8192, 8192, 8192
    assert planned(*cube).stats.kernel == planned(*cube, A100).stats.kernel == "emulated"
    for options in {"blocking": False}, {"compute_type": "64f"}, {"algo": "autotune"}:
        assert planned(*cube, **options).stats.kernel == "cublaslt"
    assert planned(*cube, machine_of(typical_card((7, 0)))).stats.kernel == "cublaslt"
    for limit, kernel in (1 << 30, "emulated"), (1 << 27, "cublaslt"):
        stats = planned(*cube, limit=limit).stats
        assert stats.kernel == kernel and stats.peak_workspace_bytes <= limit
    monkeypatch.setenv("DISTGEMM_EMULATION", "off")
    assert planned(*cube).stats.kernel == "cublaslt"
    monkeypatch.setenv("DISTGEMM_EMULATION", "0")
    with pytest.raises(dg.ArgumentError, match="DISTGEMM_EMULATION is '0'"):
        planned(*cube)


def test_measured_rates_do_not_change_the_pick():
    assert planned(el.FLOAT64, 115200, 8, 8, 8, H100_NODES.scaled("odd", 1e6)).stats.kernel == "small"


def test_a_machine_file_of_info_names_its_card(tmp_path):
    path = tmp_path / "machine.json"
    path.write_text(replace(A100, name="GPU 0: NVIDIA A100-SXM4-80GB, compute capability 8.0 (measured)").to_json())
    assert "card" not in json.loads(path.read_text()) and load_machine(path).card == A100.card


def test_one_more_entry_is_picked_and_priced(monkeypatch):
    class Faster(SmallEntry):
        name = "faster"

        def seconds(self, work, machine):
            return super().seconds(work, machine) / 2

    before = planned(el.FLOAT64, 10**6, 8, 8, 8).choice.cost.seconds
    monkeypatch.setattr(kernel_list, "OWN_KERNELS", (*kernel_list.OWN_KERNELS, Faster))
    run = planned(el.FLOAT64, 10**6, 8, 8, 8)
    assert run.stats.kernel == "faster" and run.choice.cost.seconds == pytest.approx(before / 2, rel=0.05)


@pytest.mark.parametrize("type_", [el.FLOAT32, el.COMPLEX128, el.BFLOAT16, el.INT8])
def test_many_tiles_are_priced_as_each_alone(type_):
    problem, random = planned(type_, 999, 41, 37, 3001).problem, np.random.default_rng(0)
    lengths = (2 ** random.uniform(-1, [[16], [8], [8], [13]], (4, 200))).astype(np.int64)
    alone = [product_seconds(problem, H100_NODES, column[:, None])[0] for column in lengths.T]
    np.testing.assert_allclose(product_seconds(problem, H100_NODES, lengths), alone, rtol=1e-12)
    np.testing.assert_array_equal(np.array(alone) > 0, lengths.all(axis=0))


def test_the_tuning_key_is_that_of_the_first_release():
    (path,) = (ROOT / "tests" / "release" / "0.1.0").glob("cache/distgemm/tuning-v1/*.json")
    shapes = {"a": (1, 96, 160), "b": (1, 160, 224), "out": (1, 96, 224)}
    product = Multiply(*(Ref(name, el.FLOAT32, View.dense(shape)) for name, shape in shapes.items()))
    options = dg.MatmulOptions()
    config = KernelConfig(resolve_precision(el.FLOAT32, el.FLOAT32, None, options), options, {}, 32 << 20)
    rules = cublas_rules(config.precision, H100, (), False)
    found = signature(product, rules.call(product, {}), rules, 0, 1, config, 0)
    assert found.tuning_key(H100._replace(name="NVIDIA H100 80GB HBM3"), 130100) == json.loads(path.read_text())["key"]
