"""Random kinds of calls in which no input moves, each of which can be made in any size."""

import numpy as np

import distgemm as dg
from support.memory import poisoned
from support.scenarios import BF16


class Kind:
    """Everything about a call but its extents. All ranks draw the same."""

    def __init__(self, seed, ranks):
        random = np.random.default_rng([seed, ranks])
        self.seed, self.ranks, self.batch = seed, ranks, "pq"[: random.integers(3)]
        self.cut = str(random.choice([*self.batch[:1], "m", "n", "k", "k"]))
        self.dtype = [np.float64, np.float32, np.complex128, BF16, np.int8][random.integers(5)]
        self.b_dtype = np.float32 if self.dtype is np.float64 and random.random() < 0.3 else self.dtype
        self.transposes = {f"transpose_{x}": bool(random.integers(2)) for x in "ab"}
        self.shared = random.choice(["a", "b", "", ""]) if self.cut != "p" else ""  # lacks the batch axes
        self.single = random.choice([*"mnk", *[""] * 9])  # an axis of extent 1
        self.orders = {role: str(random.choice(["C", "F"])) for role in ("a", "b", "c", "out")}
        self.pads = {role: int(random.choice([0, 0, 3])) for role in self.orders}
        self.output = random.choice(["new", "out", "in place", "separate c"])
        self.has_bias = random.random() < 0.3 and self.cut != "n"
        self.scalars = {"alpha": int(random.choice([1, 2]))}
        if self.output in ("in place", "separate c"):
            self.scalars["beta"] = int(random.choice([0, 1, -1]))

    def __repr__(self):
        return f"Kind({vars(self)})"

    def labels(self, role):
        matrix = {"a": "mk", "b": "kn"}.get(role, "mn")
        return self.batch * (role != self.shared) + matrix[:: -1 if self.transposes.get(f"transpose_{role}") else 1]

    def arguments(self, size_seed, rank):
        """This rank's keywords on the host, and its part of the right result."""
        random = np.random.default_rng([self.seed, size_seed])
        extents = {label: int(random.integers(2, 5 if label in "pq" else 9)) for label in "pqmn"}
        extents |= {"k": int(random.integers(9, 14)), self.single: 1}
        sizes = random.integers(9, 14, self.ranks) if self.cut == "k" else random.integers(2, 6, self.ranks)
        extents[self.cut] = int(sizes.sum())
        whole = {role: random.integers(-1, 2, [extents[x] for x in self.labels(role)]) for role in ("a", "b", "c")}
        bias = random.integers(-3, 4, extents["n"])
        due = self.scalars["alpha"] * np.einsum(
            f"{self.labels('a')},{self.labels('b')}->{self.labels('c')}", whole["a"], whole["b"]
        )
        due += self.scalars.get("beta", 0) * whole["c"] + bias * self.has_bias

        def own(role, array):
            labels = self.labels(role)
            return np.split(array, np.cumsum(sizes), labels.index(self.cut))[rank] if self.cut in labels else array

        def stored(role, values, dtype):
            room = poisoned([n + self.pads[role] for n in values.shape], dtype).copy(self.orders[role])
            view = room[tuple(map(slice, values.shape))]
            view[...] = values
            return view

        result = np.int32 if self.dtype is np.int8 else self.dtype
        keywords = {"options": dg.MatmulOptions(**self.transposes), **self.scalars}
        for role, dtype in (("a", self.dtype), ("b", self.b_dtype), ("c", result), ("out", result)):
            labels = self.labels(role)
            keywords[f"{role}_layout"] = dg.Sharded(labels.index(self.cut)) if self.cut in labels else dg.Replicated()
            keywords[role] = stored(role, own(role, whole.get(role, whole["c"] + 5)), dtype)
        if self.has_bias:
            keywords["bias"] = bias.astype(result)
        if self.output == "in place":
            keywords["out"] = keywords["c"]
        for role in {"new": ["c", "out"], "out": ["c"]}.get(self.output, []):
            del keywords[role]
        return keywords, own("out", due)
