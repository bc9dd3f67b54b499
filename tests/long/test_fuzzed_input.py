"""Whatever is typed or stored, the parsers of flags, headers and records give a result or a DistGemmError."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.file_jobs import integers

import distgemm as dg
from distgemm.cli import flags
from distgemm.cli.commands import parser_for
from distgemm.cli.run import job_settings
from distgemm.outofcore.files.arrays import Contiguous
from distgemm.outofcore.files.raw import parse_dtype, parse_shape
from distgemm.outofcore.files.registry import destination_for, parse_locator
from distgemm.outofcore.inputs import open_inputs
from distgemm.outofcore.resume import record
from distgemm.outofcore.resume.output import Output
from distgemm.outofcore.resume.samples import surroundings_sample
from distgemm.problem.elements import element_type
from distgemm.quantities import parse_bytes, parse_scalar

WORDS = """
    0 -1 7 13x7 2,3 1e400 nan -inf 1+2i (1,2) (,) 20GiB 1e99P m=2,k=4 k=0 sharded:k sharded:-9 root:3 partial
    block-cyclic:auto:0x2 block-cyclic:1x1:2x2 f64 >c8 <bf16 int4 T col relu 32f x.npy x.bin x.npy: . ~x
""".split()  # noqa: SIM905
WORDS += "", " ", "-", "--", "\0", "\n", "٣", "²", "İ", "\udcff", "%s", "9" * 5000, "a/" * 3000
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    2**63,
    10**30,
    "",
    "F64",
    "a\0",
    [],
    [[]],
    [-1, 2],
    [0, 10**30],
    [1] * 99,
    {},
    {"a": 1},
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fuzz(rounds, attempt):
    """Both outcomes must be common, or the inputs test only the first check."""
    outcomes = Counter()
    for seed in range(rounds):
        try:
            attempt(random.Random(seed))
            outcomes["result"] += 1
        except dg.DistGemmError:
            outcomes["error"] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert min(outcomes["result"], outcomes["error"]) >= rounds / 50, outcomes


def mutated(chance, data, pieces):
    for _ in range(chance.choice([0, 1, 1, 1, 2, 4])):
        place, piece = chance.randrange(min(len(data), chance.choice([200, 10**6])) + 1), chance.choice(pieces)
        data = data[:place] + piece + data[place + chance.choice([0, 1, len(piece), len(piece), 10**6]) :]
    return data


def with_odd_value(chance, tree):
    if not tree or not isinstance(tree, dict | list) or chance.random() < 0.1:
        return chance.choice(ODD_VALUES)
    tree, key = tree.copy(), chance.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    tree[key] = with_odd_value(chance, tree[key])
    if chance.random() < 0.1:
        del tree[key]
    return tree


def read_all(parser, name):
    for each in open_inputs(job_settings(parser.parse_args(["run", name, name, "-o", "D.npy"]), 1)).values():
        assert each.nbytes < 10**6 and (each.map() if each.is_mappable else each.load()).shape == each.stored.shape


@pytest.fixture(scope="module")
def parser():
    return parser_for(["run"])


def test_flags(parser):
    np.save("x", integers(13, 7))
    integers(13, 7).tofile("x.bin")
    commands = parser._subparsers._group_actions[0].choices
    starts = {"run": "x.npy x.npy -o D.npy", "bench": "--m 2 --n 3 --k 4", "plan": "--ranks 2 --m 2 --n 3 --k 4"}

    def attempt(chance):
        name = chance.choice(list(starts))
        known = sorted(commands[name]._option_string_actions.keys() - {"-h", "--help"})
        arguments = [name, *starts[name].split()]
        for _ in range(chance.choice([1, 1, 2, 3])):
            arguments += chance.choice(known), mutated(chance, chance.choice(WORDS), WORDS)
        if chance.random() < 0.2:
            arguments[chance.randrange(len(arguments))] = chance.choice(WORDS)
        options = parser.parse_args(flags.join_negative_values(arguments))
        if hasattr(options, "m"):
            flags.generated_product(options, 2)
        if hasattr(options, "output"):
            settings = job_settings(options, 2)
            settings.for_library({})
            open_inputs(settings)
            destination_for(options.output, np.dtype(float), options.out_order == "col")

    fuzz(3000, attempt)


@pytest.mark.parametrize(
    ("parse", "sample"),
    [
        (parse_scalar, "(1.5e3,-2)"),
        (parse_scalar, "1+2i"),
        (lambda text: parse_bytes(text, "size"), "20.5GiB"),
        (parse_shape, "3x4x5"),
        (parse_dtype, ">int16"),
        (element_type, "bf16"),
        (parse_locator, "x.h5:a/b"),
        (flags.parse_split, "m=2,k=4"),
        (lambda text: flags.parse_layout(text, 4), "block-cyclic:2x2:8x8"),
    ],
)
def test_values(parse, sample):
    fuzz(1000, lambda chance: parse(mutated(chance, sample, [*WORDS, *"0123456789_.,:+-eijx()"])))


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "packed.npz", "x.safetensors"])
def test_headers(parser, name):
    array = integers(3, 4)
    np.save("x", array)
    np.savez("x", array)
    np.savez_compressed("packed", array)
    save_file({"a": array}, "x.safetensors", {"note": "x"})
    whole = Path(name).read_bytes()
    pieces = [bytes([byte]) for byte in b"\0\1\2\3\x7f\xff(){}[]',:-.0139OUVSbifc<>|\\"]
    pieces += b"True", b"None", b"9" * 30, b"\xff" * 8, b"(" * 300, b"[" * 3000, b"[('a','f8')]"

    def attempt(chance):
        Path(name).write_bytes(mutated(chance, whole, pieces))
        read_all(parser, name)

    fuzz(400, attempt)


@pytest.mark.parametrize("name", ["x.npy", "x.safetensors"])
def test_well_formed_headers_with_odd_values(parser, name):
    def attempt(chance):
        if name == "x.npy":
            fields = {"descr": chance.choice(["<f8", ">i4", "|V2", "<U2", "<M8[s]", "|S0", "2f4"]), "shape": [3, 4]}
            fields = with_odd_value(chance, fields) if chance.random() < 0.8 else fields
            text = repr(fields).replace("{", "{'fortran_order': True, ", 1).translate({91: "(", 93: ")"}).encode()
            head = b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little")
        else:
            entry = {"dtype": "F64", "shape": [3, 4], "data_offsets": [0, 96]}
            text = json.dumps(with_odd_value(chance, {"a": entry, "__metadata__": {"k": "v"}})).encode()
            head = len(text).to_bytes(8, "little")
        Path(name).write_bytes(head + text + bytes(96))
        read_all(parser, name)

    fuzz(400, attempt)


def test_hdf5_files_cut_short(parser):
    """HDF5's own parser is not ours to fuzz, but its errors are ours to pass on."""
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("a", data=integers(30, 40), compression="gzip", fletcher32=True)
    whole = Path("x.h5").read_bytes()

    def attempt(chance):
        end = chance.choice([len(whole), len(whole) - 100, chance.randrange(len(whole))])
        Path("x.h5").write_bytes(whole[:end].ljust(len(whole) * (end == len(whole) - 100), b"\0"))
        read_all(parser, "x.h5")

    fuzz(50, attempt)


def test_records():
    result = Contiguous(Path("D.npy"), (3, 4), np.dtype(float))
    job = record.Fingerprint({"A": "a"}, {"/a": "x"}, {"a": record.InputFingerprint("/a", "", "0")})

    def resume():
        output = Output(destination_for(parse_locator("D.npy"), result.dtype, False), result, job, Path())
        try:
            array, unfinished = output.open(resume=True)
            assert array.end <= array.path.stat().st_size
            assert all(0 <= i < i + n <= end for box in unfinished for i, n, end in zip(*box, (3, 4), strict=True))
            return unfinished
        finally:
            output.close()

    partial = Contiguous(Path(".D.npy.0123abcd.part"), result.shape, result.dtype, 128)
    with partial.path.open("wb") as file:
        np.save(file, np.zeros(result.shape))
    progress = record.Checkpoint(job, "0123abcd", 128, 224, surroundings_sample(partial), [((1, 0), (2, 4))], "")
    whole = record.encode(record.Record(progress, [record.FinishedJob("o", "f", "i", "", "s", "t", True, False)]))

    def damaged(chance):
        Path(".D.npy.resume").write_bytes(mutated(chance, whole, [*re.findall(rb".", b'0129 "[]{},\xff'), b"[" * 9999]))
        assert resume() == [((1, 0), (2, 4))]

    def forged(chance):
        fields = {key: value for key, value in json.loads(whole).items() if key != "sha256"}
        fields["version"] = chance.choice([1, 2])
        if isinstance(fields := with_odd_value(chance, fields), dict):
            fields = {**fields, "sha256": record.checksum(fields)}
        Path(".D.npy.resume").write_text(json.dumps(fields))
        resume()

    fuzz(500, damaged)
    fuzz(1000, forged)


def test_values_as_people_write_them():
    scalars = ["1+2i", "1 + 2J", "(1,2)", "( 1.0d0 , 2D0 )", "1+2im", "1+2*i", "(1+2j)"]
    assert {parse_scalar(text) for text in scalars} == {1 + 2j}
    assert [parse_scalar(text) for text in ("-.5", "−3", "1d-3", "-i", "1_000")] == [-0.5, -3, 0.001, -1j, 1000]
    sizes = "20GB", "20 gib", "20G", "1.1kB", "1_000 bytes", "9007199254740993"
    assert [parse_bytes(text, "") for text in sizes] == [20 * 10**9, 20 << 30, 20 << 30, 1100, 1000, 2**53 + 1]
    for name, spellings in {"float64": "f64 double D np.float64 real*8", "complex128": "Z complex*16"}.items():
        assert {element_type(text).name for text in spellings.split()} == {name}
    for parse, text in [(parse_scalar, "1 2"), (parse_scalar, "1,5"), (parse_scalar, "1e999"), (element_type, "float")]:
        with pytest.raises(dg.DistGemmError):
            parse(text)
