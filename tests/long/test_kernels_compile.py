"""Every kind of CUDA kernel compiles, without a GPU, for the oldest and the newest cards."""

import os
import subprocess
import sys

import pytest

from distgemm.backends.cuda.cublaslt.gelu_repair import repair_source
from distgemm.backends.cuda.entries import mid, shallow, skinny
from distgemm.backends.cuda.jit.sources import Source
from distgemm.backends.cuda.kernels import deep as deep_design
from distgemm.backends.cuda.kernels import small as small_design
from distgemm.backends.cuda.kernels import small_generic, wgmma
from distgemm.backends.cuda.kernels.elementwise_design import Elementwise, Walk, elementwise_source
from distgemm.backends.kernel_list import rules_for
from distgemm.backends.protocols import KernelConfig
from distgemm.cluster.cards import H100
from distgemm.cluster.machine import H100_NODES
from distgemm.emulation.kernels import cuda as exact_design
from distgemm.emulation.moduli import Exactness
from distgemm.emulation.operations import Emulating, ExactMultiply, RowScales, RowStats
from distgemm.emulation.problem import residue_precision
from distgemm.emulation.tiling import Tiling
from distgemm.errors import DistGemmError
from distgemm.grouped.kernels import cuda as blocks_design
from distgemm.grouped.operations import CopyBlocks, MultiplyBlocks
from distgemm.grouped.tables import Blocks, Products
from distgemm.ir.operations import Multiply
from distgemm.layout.view import View
from distgemm.problem import elements as el
from distgemm.problem.options import MatmulOptions
from distgemm.problem.precision import addend_type, resolve_precision
from distgemm.problem.refs import EpilogTerms, Ref


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs cuda-bindings and NVRTC: {error}")

    from distgemm.backends.cuda.jit import nvrtc as compiler

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return compiler


@pytest.fixture
def compiles(compiler):
    def check(source, architectures=(75, 90)):
        for architecture in architectures:
            assert compiler.binary_for(source, architecture).startswith(b"\x7fELF")
        assert source.shared_bytes <= (64 if 75 in architectures else 227) << 10

    return check


def batched(type_, m, n, k, epilogue=False):
    a, b, d = (Ref(name, type_, View.dense((999, *shape))) for name, shape in zip("abd", ((m, k), (k, n), (m, n))))
    return Multiply(a._replace(conjugated=type_.is_complex), b, d, EpilogTerms(epilogue, c=d if epilogue else None))


def test_the_repair_of_a_fused_gelu(compiles):
    compiles(repair_source(el.FLOAT16, el.FLOAT16, el.FLOAT16))
    compiles(repair_source(el.E4M3, el.E5M2, el.BFLOAT16))


@pytest.mark.parametrize("types", [(el.E4M3, el.FLOAT64), (el.BFLOAT16, el.INT4), (el.COMPLEX128, el.E5M2)], ids=str)
def test_a_conversion_has_every_walk_in_one_binary(compiler, types):
    binary = compiler.binary_for(elementwise_source(Elementwise(types)), 75)
    assert all(f".text.{walk}".encode() in binary for walk in Walk)


def test_clearing(compiles):
    compiles(elementwise_source(Elementwise((el.FLOAT16, None))), (75,))


@pytest.mark.parametrize(("math", "target"), [(el.FLOAT32, el.FLOAT16), (el.COMPLEX64,) * 2, (el.FLOAT64, el.INT8)])
def test_epilogues(compiles, math, target):
    types = target, math, target, target, *[el.FLOAT32] * 3
    compiles(elementwise_source(Elementwise(types, math, True, True, True, True, "gelu", True)))


@pytest.mark.parametrize("type_", [*el.BLAS_TYPES, el.FLOAT16, el.BFLOAT16], ids=str)
def test_small_matrices(compiles, type_):
    compiles(small_design.design(small_design.describe(batched(type_, 3, 3, 3, epilogue=True), {})).source, (75, 100))
    compiles(small_design.design(small_design.describe(batched(type_, 32, 32, 32), {})).source, (75,))
    for dest in {type_, addend_type(type_)}:
        compiles(small_generic.variant(type_, dest).source, (75, 100))


@pytest.mark.parametrize("type_", [el.COMPLEX64, el.COMPLEX128], ids=str)
def test_a_long_k(compiles, type_):
    compiles(deep_design.design(deep_design.describe(batched(type_, 70, 70, 12288))).source, (90,))
    compiles(deep_design.generic_source(type_), (90,))


@pytest.mark.parametrize(
    ("type_", "exactness"), [(el.FLOAT16, Exactness(30)), (el.COMPLEX128, Exactness(82, has_nonfinite=True))], ids=str
)
def test_emulation(compiles, type_, exactness):
    precision, plain = resolve_precision(type_, type_, None, MatmulOptions(reproducible=True)), batched(type_, 5, 5, 5)
    norms, table = plain.dest._replace(type=el.FLOAT64), Ref("table", el.FLOAT64, View.dense((7, 999, 5)))
    product = ExactMultiply(plain.a, plain.b, norms, norms, exactness, precision.sums, plain.dest)
    operations = Tiling(
        product,
        rules_for(H100_NODES, KernelConfig(None, MatmulOptions(), {}, residues=residue_precision(True))),
        1 << 30,
    ).operations()
    operations += RowStats(plain.a, table, False), RowStats(plain.a, table, True)
    operations.append(RowScales(table.seen_as(View.dense((7, 4995))), norms, norms, 5))
    for source in {exact_design.design(each).source for each in operations if isinstance(each, Emulating)}:
        compiles(source, (90,) if type_.is_complex else (75,))
    types = type_, precision.sums, type_, *[None] * 4
    compiles(elementwise_source(Elementwise(types, precision.finish, is_strict=True)), (90,))


@pytest.mark.parametrize("type_", [el.FLOAT16, el.BFLOAT16, el.FLOAT64, el.COMPLEX64], ids=str)
def test_tables_of_blocks(compiles, type_):
    blocks = Blocks.batch(batched(type_, 5, 5, 5).dest)
    operation = MultiplyBlocks(Products.of(blocks, blocks, blocks), True)
    precision = resolve_precision(type_, type_, None, MatmulOptions())
    for card, architectures in (None, (75,)), (H100, (80, 90)):
        compiles(blocks_design.design(operation, precision, card).grids[0].source, architectures)


@pytest.mark.parametrize("type_", [el.FLOAT32, el.COMPLEX128], ids=str)
def test_mid_size_and_skinny_matrices(compiles, type_):
    compiles(skinny.source_of(type_), (80, 100))
    compiles(next(iter(mid.sources_of(type_).values())), (80, 100))


def test_warpgroups(compiles):
    compiles(wgmma.source_of(el.INT8, el.INT8, True, 2), (90,))
    compiles(wgmma.source_of(el.FLOAT16, el.FLOAT32, False, 1), (90,))


def test_real_rows_are_copied_for_a_complex_product(compiles):
    rows = Blocks.batch(batched(el.FLOAT32, 5, 5, 5).dest)
    precision = resolve_precision(el.FLOAT32, el.COMPLEX64, None, MatmulOptions())
    compiles(blocks_design.design(CopyBlocks(rows, rows), precision, H100).grids[0].source, (75,))


HALVING = Source('extern "C" __global__ void halve(float* x) { *x *= 0.5f; }', "halve", 1)


def test_a_card_that_nvrtc_does_not_know_gets_ptx_that_keeps_subnormals(compiler):
    ptx = compiler.binary_for(HALVING, 999)
    assert b"mul.f32" in ptx and b"ftz" not in ptx


def test_a_kernel_is_compiled_once(compiler, monkeypatch):
    binary = compiler.binary_for(HALVING, 90)
    monkeypatch.setattr(compiler, "_compile", lambda *_: b"anew")
    assert compiler.binary_for(HALVING, 90) == binary
    assert compiler.binary_for(HALVING, 80) == compiler.binary_for(HALVING._replace(is_strict=True), 90) == b"anew"


def test_a_failure_tells_the_compilers_words(compiler):
    with pytest.raises(DistGemmError, match='identifier "y" is undefined'):
        compiler.binary_for(HALVING._replace(text=HALVING.text.replace("*x *=", "*y *=")), 90)


EXIT_WHILE_COMPILING = """
import os, sys, time
from distgemm.backends.cuda.jit import background
from distgemm.backends.cuda.kernels import deep
from distgemm.problem.elements import COMPLEX128

compilation = background.Compilation(lambda: deep.design(deep.DeepProduct(COMPLEX128, 70, 70, (1,) * 8)), 90)
compilation.note_use(1)
time.sleep(0.1)
if not (child := os.fork()):
    background.wait()
    os._exit(0)
sys.exit(os.waitpid(child, 0)[1])
"""


def test_a_fork_and_an_exit_during_a_compilation(compiler, tmp_path):
    subprocess.run([sys.executable, "-c", EXIT_WHILE_COMPILING], check=True, timeout=60)
    assert [path.suffix for path in tmp_path.rglob("*.*")] == [".bin"]


def test_eight_processes_compile_a_kernel_once(compiler):
    program = (
        "import time; from distgemm.backends.cuda.jit import nvrtc, sources; compile_ = nvrtc._compile\n"
        "nvrtc._compile = lambda *given: print('compiled') or time.sleep(2) or compile_(*given)\n"
        f"assert nvrtc.binary_for(sources.{HALVING!r}, 90)"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) for _ in range(8)]
    assert b"".join(rank.communicate(timeout=120)[0] for rank in ranks) == b"compiled\n"
    assert not any(rank.returncode for rank in ranks)


@pytest.mark.parametrize("type_", el.BLAS_TYPES, ids=str)
def test_the_kernel_for_a_short_k(compiles, type_):
    for is_on in (False, True):
        compiles(shallow.source_of(type_, shallow.tile_of(type_), (is_on, False), is_on, is_on))
