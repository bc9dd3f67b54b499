"""Seeded grouped products in flat buffers, and their results by a loop over the products."""

import numpy as np

import distgemm as dg
from support.memory import poisoned
from support.scenarios import BF16, exact, integers

# With the largest magnitude at which the sums stay exact.
GROUPED_TYPES = [
    (np.float64, 9999),
    (np.complex128, 9999),
    (np.float32, 60),
    (np.complex64, 30),
    (np.float16, 3),
    (BF16, 9),
]


class Stack:
    """Products with gaps around their blocks, of which some are empty and some share a block of C."""

    def __init__(self, seed, extents=(0, 1, 2, 3, 5, 5, 17), most=30):
        random = np.random.default_rng(seed)
        self.dtype, self._largest = GROUPED_TYPES[seed % len(GROUPED_TYPES)]
        self._random, count = random, int(random.integers(1, most))
        self.order, is_tight = random.choice(["row", "col"]), random.random() < 0.25
        self.trans = {"a": random.choice(list("NTC")), "b": random.choice(list("NTC")), "c": "N"}
        self.owners = (
            np.arange(count) if is_tight or random.random() < 0.3 else random.integers(0, count // 3 + 1, count)
        )
        m, n, k = random.choice(extents, (3, count))
        self.extents = m, n, k = m[self.owners], n[self.owners], k
        self.fields, self.buffers, self._index = {}, {}, {}
        for role, sides, owners in (
            ("a", (m, k), np.arange(count)),
            ("b", (k, n), np.arange(count)),
            ("c", (m, n), self.owners),
        ):
            self._lay_out(role, *sides, owners, is_tight)
        is_complex = np.dtype(self.dtype).kind == "c"
        self.alpha = [1, 1, -2, 0, 1 + 2j if is_complex else 3][random.integers(5)]
        self.beta = [0, 0, 1, 2 - 1j if is_complex else -3][random.integers(4)]
        for role in "ab" * (self.alpha != 0) + "c" * (self.beta != 0):
            for index in self._index[role]:
                self.buffers[role][index] = integers(random, index.shape, self._largest, self.dtype)
        keywords = {"trans_a": self.trans["a"], "trans_b": self.trans["b"], "order": self.order}
        self.desc = dg.GroupedDesc(m, n, k, alpha=self.alpha, beta=self.beta, **keywords, **self.fields)

    def _lay_out(self, role, rows, columns, owners, is_tight):
        by_rows = (self.order == "row") == (self.trans[role] == "N")
        lines, run = (rows, columns) if by_rows else (columns, rows)
        ld, offset, end = run + self._random.choice([0, 0, 3], len(run))[owners] * (not is_tight), 0 * run, 0
        for owner in owners if is_tight else self._random.permutation(np.unique(owners)):
            first = np.flatnonzero(owners == owner)[0]
            offset[owners == owner] = end = end + self._random.integers(3) * (not is_tight)
            end += lines[first] * ld[first]
        self.fields |= {} if is_tight else {f"ld{role}": ld, f"{role}_offset": offset}
        self.buffers[role] = poisoned((end + 2,), self.dtype)
        stored = [
            start + step * np.arange(x)[:, None] + np.arange(y) for start, step, x, y in zip(offset, ld, lines, run)
        ]
        self._index[role] = [index if by_rows else index.T for index in stored]

    def factors(self, role):
        found = [exact(self.buffers[role][index]) for index in self._index[role]]
        return [x.conj() for x in found] if self.trans[role] == "C" else found

    def expected(self):
        """All of the buffer of C after the call."""
        after, sums = self.buffers["c"].copy(), {}
        for owner, a, b in zip(self.owners, self.factors("a"), self.factors("b")):
            sums[owner] = sums.get(owner, 0) + (np.einsum("ik,kj->ij", a, b) if self.alpha else 0)
        for owner, index in zip(self.owners, self._index["c"]):
            after[index] = self.alpha * sums[owner] + (self.beta * exact(self.buffers["c"][index]) if self.beta else 0)
        return after
