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


def integers(random, shape, largest, dtype):
    values = random.integers(-largest, largest + 1, shape).astype(np.float64)
    return values + 1j * random.integers(-largest, largest + 1, shape) if np.dtype(dtype).kind == "c" else values


def exact(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


class Scenario:
    """The same seed gives the same product on every rank."""

    def __init__(self, seed, ranks, extents=(0, 1, 2, 3, 5, 7, 8, 9, 12, 16, 17, 24), kinds=ALL_KINDS, emulated=False):
        self.seed, self.ranks = seed, ranks
        random = np.random.default_rng([seed, ranks])
        types = [each for each in TYPES if each[2] is each[3] is not np.int32] if emulated else TYPES
        type_a, type_b, self.result_type, accumulator, largest = types[random.integers(len(types))]
        m, n, k = (int(random.choice(extents[random.random() > 0.1 :])) for _ in range(3))
        batches = [((), ()), ((), ()), ((3,), (3,)), ((5,), ()), ((1,), (4,)), ((2, 1), (3,)), ((2, 3), (2, 3))]
        batch_a, batch_b = batches[random.integers(len(batches))]
        a, b = (
            integers(random, (*batch_a, m, k), largest, type_a),
            integers(random, (*batch_b, k, n), largest, type_b),
        )
        self.expected = np.einsum("...ik,...kj->...ij", a, b)
        shape = self.expected.shape

        options = {"compute_type": "emulated"} if emulated else {}
        self.arrays, self.types = {}, {"a": type_a, "b": type_b}
        for role, matrix in (("a", a), ("b", b)):
            op = random.choice(["N", "N", "T", "C"])
            self.arrays[role] = {"N": matrix, "T": matrix.swapaxes(-1, -2), "C": matrix.swapaxes(-1, -2).conj()}[op]
            if op != "N":
                options[f"{'conjugate_' * (op == 'C')}transpose_{role}"] = True
            if self.types[role] in BYTES_ON_GPU:
                options[f"type_{role}"] = self.types[role]
        self.layouts = {role: random_layouts(random, self.arrays[role].shape, ranks, kinds) for role in "ab"}
        self.layouts["out"] = random_layouts(random, shape, ranks, kinds)
        self.is_partial = isinstance(self.layouts["out"][0], dg.Partial)
        self.result_type = accumulator if self.is_partial else self.result_type
        self.keywords = {"split": random_split(random, ranks)}
        self.output = random.choice(["new", "given", "in place"])
        self._add_epilog(random, options, largest)
        self.keywords["options"] = dg.MatmulOptions(**options)
        self.pieces = {role: pieces(array, self.layouts[role], random) for role, array in self.arrays.items()}

    def _add_epilog(self, random, options, largest):
        kind, shape = np.dtype(self.result_type).kind, self.expected.shape
        alpha = random.choice([1, 1, 1, 0, -2, 1 + 2j if kind == "c" else 3]).item()
        self.keywords["alpha"] = alpha = alpha if alpha.imag else alpha.real
        self.expected = self.expected * alpha
        if kind == "c":
            self.expected = self.expected.astype(complex)

        def add(role, values, dtype, layouts=None):
            self.arrays[role], self.types[role] = values, dtype
            self.layouts[role] = layouts or [dg.Replicated()] * self.ranks
            return values

        if kind != "i" and random.random() < 0.15:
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
        rounded = exact(self.expected.astype(self.result_type))
        for rank, result in enumerate(results):
            due = piece(rounded, self.layouts["out"][rank], rank, self.ranks)
            assert (result is None) == (due is None), self
            if due is not None:
                assert (result.dtype, result.shape) == (self.result_type, due.shape), self
            if due is not None and not self.is_partial:
                np.testing.assert_array_equal(exact(result), due, f"rank {rank}, {self}")
        if self.is_partial:
            np.testing.assert_array_equal(sum(map(exact, results)), rounded, repr(self))
