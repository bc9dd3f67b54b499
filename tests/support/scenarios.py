"""Seeded random products on small integers, whose right result is exact in every type."""

import ml_dtypes
import numpy as np

import distgemm as dg
from support.memory import BYTES_ON_GPU, Embedded
from support.pieces import ALL_KINDS, piece, pieces, random_layouts, random_split

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
# The types of A, B, the result and the accumulator, and the largest magnitude in the operands.
TYPES = [
    (np.float64, np.float64, np.float64, np.float64, 10000),
    (np.float64, np.float64, np.float64, np.float64, 10000),
    (np.float32, np.float32, np.float32, np.float32, 60),
    (np.complex128, np.complex128, np.complex128, np.complex128, 10000),
    (np.complex64, np.complex64, np.complex64, np.complex64, 30),
    (np.float16, np.float16, np.float16, np.float32, 6),
    (BF16, BF16, BF16, np.float32, 30),
    (np.int8, np.int8, np.int32, np.int32, 120),
    (E4M3, E5M2, BF16, np.float32, 3),
    (np.float32, np.complex64, np.complex64, np.complex64, 30),
]
EXTENTS = 0, 1, 2, 3, 5, 7, 8, 9, 12, 16, 17, 24
_LONG = 5, 5, 7, 8, 9, 12, 16, 17, 24
VARIANTS = {
    "lower": {"fill": "lower"},
    "upper": {"fill": "upper"},
    "emulated triangle": {"fill": "lower", "emulated": True},
    "gram": {"gram": True},
    "block scales": {"block": 4, "extents": _LONG},
    "all": {"fill": "upper", "gram": True, "block": 4, "extents": _LONG},
}


def use_small_blocks(monkeypatch):
    """Makes small products take the paths of large ones."""
    monkeypatch.setattr("distgemm.compiler.legalize.triangles._heights", lambda stairs: [2 << stairs.length % 3])
    monkeypatch.setattr("distgemm.compiler.legalize.triangles._WORTHWHILE", np.inf)
    monkeypatch.setattr("distgemm.runtime.cached_call._SMALLEST_GRAM", 1)
    monkeypatch.setattr("distgemm.problem.block_scales.BLOCK", 4)


def integers(random, shape, largest, dtype):
    values = random.integers(-largest, largest + 1, shape).astype(np.float64)
    return values + 1j * random.integers(-largest, largest + 1, shape) if np.dtype(dtype).kind == "c" else values


def exact(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


class Scenario:
    """The same seed gives the same product on every rank.

    With `gram`, B is the very array that A is. `block` is the side of the blocks that have a scale each.
    """

    def __init__(self, seed, ranks, extents=EXTENTS, kinds=ALL_KINDS, emulated=False, fill="full", gram=False, block=0):
        self.seed, self.ranks, self.gram = seed, ranks, gram
        random = np.random.default_rng([seed, ranks])
        types = [each for each in TYPES if each[2] is each[3] is not np.int32] if emulated else TYPES
        type_a, type_b, self.result_type, accumulator, largest = types[random.integers(len(types))]
        m, n, k = (int(random.choice(extents[random.random() > 0.1 :])) for _ in range(3))
        n = m if gram or fill != "full" else n
        batches = [((), ()), ((), ()), ((3,), (3,)), ((5,), ()), ((1,), (4,)), ((2, 1), (3,)), ((2, 3), (2, 3))]
        batch_a, batch_b = batches[random.integers(len(batches))]
        a, b = (
            integers(random, (*batch_a, m, k), largest, type_a),
            integers(random, (*batch_b, k, n), largest, type_b),
        )
        ops = random.permutation(["N", random.choice(["T", "C"])]).tolist() if gram else [None, None]
        if gram:
            type_a = type_b = E4M3 if type_a is E4M3 else type_b
            a = integers(random, a.shape, largest, type_a)
            b = a.swapaxes(-1, -2).conj() if "C" in ops else a.swapaxes(-1, -2)
        self.arrays, self.types, self.layouts = {}, {"a": type_a, "b": type_b}, {}
        scaled = self._add_block_scales(random, a, b, block) if block else (a, b)
        if block and accumulator is np.int32:
            self.result_type = accumulator = np.float32
        self.expected = np.einsum("...ik,...kj->...ij", *scaled)
        shape = self.expected.shape
        lower = np.tri(m, n, dtype=bool)
        self.written = np.broadcast_to({"full": True, "lower": lower, "upper": lower.T}[fill], shape)

        options = {"fill": fill, **({"compute_type": "emulated"} if emulated else {})}
        for role, matrix, op in zip("ab", (a, b), ops):
            op = op or random.choice(["N", "N", "T", "C"])
            self.arrays[role] = {"N": matrix, "T": matrix.swapaxes(-1, -2), "C": matrix.swapaxes(-1, -2).conj()}[op]
            if op != "N":
                options[f"{'conjugate_' * (op == 'C')}transpose_{role}"] = True
            if self.types[role] in BYTES_ON_GPU:
                options[f"type_{role}"] = self.types[role]
        self.layouts |= {role: random_layouts(random, self.arrays[role].shape, ranks, kinds) for role in "ab"}
        if gram:
            self.layouts["b"] = self.layouts["a"]
        self.layouts["out"] = random_layouts(random, shape, ranks, kinds)
        self.is_partial = isinstance(self.layouts["out"][0], dg.Partial)
        self.result_type = accumulator if self.is_partial else self.result_type
        self.keywords = {"split": random_split(random, ranks)}
        self.output = random.choice(["new", "given", "in place"])
        self._add_epilog(random, options, largest)
        self.keywords["options"] = dg.MatmulOptions(**options)
        self.pieces = {role: pieces(array, self.layouts[role], random) for role, array in self.arrays.items()}

    def _add_block_scales(self, random, a, b, block):
        """Returns the scaled factors. A scale never has a shape that would make it one of the epilog's."""
        scaled, k = {"a": a, "b": b.swapaxes(-1, -2)}, a.shape[-1]
        for role in random.choice(["a", "b", "ab", "ab"]):
            lines, side = scaled[role].shape[-2], int(random.choice([1, block]))
            assert k > block
            scales = random.choice([-1, 0.5, 1, 2], (-(-lines // side), -(-k // block)))
            scaled[role] = scaled[role] * scales.repeat(side, 0).repeat(block, 1)[:lines, :k]
            self._add(f"{role}_scale", scales if role == "a" else scales.T, (np.float32, BF16)[random.integers(2)])
        return scaled["a"], scaled["b"].swapaxes(-1, -2)

    def _add(self, role, values, dtype, layouts=None):
        self.arrays[role], self.types[role] = values, dtype
        self.layouts[role] = layouts or [dg.Replicated()] * self.ranks
        return values

    def _add_epilog(self, random, options, largest):
        kind, shape = np.dtype(self.result_type).kind, self.expected.shape
        alpha = random.choice([1, 1, 1, 0, -2, 1 + 2j if kind == "c" else 3]).item()
        self.keywords["alpha"] = alpha = alpha if alpha.imag else alpha.real
        self.expected = self.expected * alpha
        if kind == "c":
            self.expected = self.expected.astype(complex)

        add = self._add
        if kind != "i" and random.random() < 0.15 and not {"a_scale", "b_scale"} & set(self.arrays):
            self.expected *= add("a_scale", 2.0 ** random.integers(-2, 2, shape[-2]), np.float32)[:, None]
            self.expected *= add("b_scale", 2.0 ** random.integers(-2, 2, shape[-1]), np.float32)
        if self.output == "in place" or random.random() < 0.3:
            self.keywords["beta"] = beta = (1, -3, 2 - 1j if kind == "c" else 2)[random.integers(3)]
            layouts = self.layouts["out"]
            if self.output != "in place" and random.random() < 0.5:
                layouts = random_layouts(random, shape, self.ranks)
            own = shape[-1:] if isinstance(layouts[0], dg.Replicated) and self.output == "new" else shape
            self.expected += beta * add(
                "c", integers(random, own, largest, self.result_type), self.result_type, layouts
            )
            if kind != "i" and own == shape:
                self.arrays["c"] = np.where(self.written, self.arrays["c"], np.nan)
        if random.random() < 0.2:
            self.expected += add("bias", integers(random, shape[-1:], largest, self.result_type), self.result_type)
        if kind != "c" and not self.is_partial and random.random() < 0.15:
            options["epilog"], self.expected = "relu", np.maximum(self.expected, 0)

    def __repr__(self):
        shapes = {role: (array.shape, np.dtype(self.types[role]).name) for role, array in self.arrays.items()}
        layouts = {role: each[0] for role, each in self.layouts.items()}
        return f"seed {self.seed} on {self.ranks} ranks, output {self.output}: {shapes} {layouts} {self.keywords}"

    def arguments(self, rank, gpu_share=0.0):
        """This rank's keywords for `matmul`, and its arrays in their poisoned surroundings."""
        random = np.random.default_rng([self.seed, rank, 1])
        embedded = {
            role: Embedded(random, values.shape, self.types[role], values, random.random() < gpu_share)
            for role, everyone in self.pieces.items()
            if (values := everyone[rank]) is not None
        }
        mine = piece(self.expected, self.layouts["out"][rank], rank, self.ranks)
        if self.output == "given" and mine is not None:
            embedded["out"] = Embedded(random, mine.shape, self.result_type, None, random.random() < gpu_share)
        elif self.output == "in place" and "c" in embedded:
            embedded["out"] = embedded["c"]
        if "out" in embedded:
            embedded["out"].written = piece(self.written, self.layouts["out"][rank], rank, self.ranks)
        if self.gram and "a" in embedded:
            embedded["b"] = embedded["a"]
        keywords = {"a": None, "b": None, **{role: each.array for role, each in embedded.items()}, **self.keywords}
        for role in {"a", "b", "c", "out"} & set(self.layouts):
            keywords[f"{role}_layout"] = self.layouts[role][rank]
        return keywords, embedded

    @staticmethod
    def kept_other_bytes(embedded):
        out = embedded.get("out")
        return all(
            each.surroundings_are_untouched() if each is out else each.is_untouched() for each in embedded.values()
        )

    def check(self, results):
        """`results` has every rank's, on the host."""
        rounded = exact(np.where(self.written, self.expected, 0).astype(self.result_type))
        if self.output != "new":  # the bytes that it keeps are checked with its surroundings
            masks = (piece(self.written, own, rank, self.ranks) for rank, own in enumerate(self.layouts["out"]))
            results = [x if x is None else np.where(mask, x, np.zeros_like(x)) for x, mask in zip(results, masks)]
        for rank, result in enumerate(results):
            due = piece(rounded, self.layouts["out"][rank], rank, self.ranks)
            assert (result is None) == (due is None), self
            if due is not None:
                assert (result.dtype, result.shape) == (self.result_type, due.shape), self
            if due is not None and not self.is_partial:
                np.testing.assert_array_equal(exact(result), due, f"rank {rank}, {self}")
        if self.is_partial:
            np.testing.assert_array_equal(sum(map(exact, results)), rounded, repr(self))
