"""The ways to make a local contraction a batch of GEMMs, of which the legalizer takes the one that is priced least.

Axes that every array walks with one stride are a run. One run each becomes m, n and k. Further runs of the result
become batch axes, and further summed ones are walked, a product at a time. Packing an array frees its axes to follow
the others' order, for the price of a copy.
"""

from collections.abc import Iterator, Sequence
from itertools import product as combinations
from math import prod
from typing import NamedTuple

from distgemm.backends.rules import Rules
from distgemm.compiler.legalize.folding import merge_batch
from distgemm.compiler.legalize.packing import packed_array, packing_seconds
from distgemm.ir.operations import ApplyEpilog, Contract, Copy, Multiply, Operation
from distgemm.layout.indices import Shape
from distgemm.layout.view import View
from distgemm.problem.elements import ElementType
from distgemm.problem.refs import PLAIN, Ref

Run = tuple[int, ...]  # axes, from the slowest to the fastest
_NO_PACKING = False, False, False
_MOST_UNPRICED = 1 << 18  # elements of A, B and D; pricing would take longer than a smaller contraction does
_MOST_WALKED = 1024  # products that add into one result


class Arrangement(NamedTuple):
    """A contraction as copies, products that add into one array, and what takes that to the destination."""

    copies: list[Operation]
    core: Multiply  # the first of the products
    walked: tuple[View, View]  # the offsets in A and in B of all of them
    finish: list[Operation]
    scratch: list[Ref]
    end: int  # bytes of the packing buffer in use

    def products(self) -> Iterator[Multiply]:
        a, b, dest = self.core.a, self.core.b, self.core.dest
        for number, (i, j) in enumerate(zip(*(view.offsets() for view in self.walked))):
            factors = a.seen_as(a.view._replace(offset=i)), b.seen_as(b.view._replace(offset=j))
            yield Multiply(*factors, dest, accumulate=True) if number else self.core


def spanning(contraction: Contract) -> tuple[Ref, Ref]:
    """A and B over all the contraction's axes, the result's first, with stride 0 along those that they lack."""
    shape, m = contraction.extents, len(contraction.dest.view.shape) - 2
    (a_offset, _, a), (b_offset, _, b) = contraction.a.view, contraction.b.view
    return (
        contraction.a.seen_as(View(a_offset, shape, (*a[: m + 1], 0, *a[m + 1 :]))),
        contraction.b.seen_as(View(b_offset, shape, (*b[:m], 0, b[-1], *b[m:-1]))),
    )


def elementwise(contraction: Contract) -> ApplyEpilog | None:
    """A contraction that sums nothing as one pass over its result, which is a copy if B is the number 1."""
    dest, epilog = contraction.dest, contraction.epilog
    outputs = range(len(dest.view.shape))
    if contraction.accumulate or prod(contraction.extents) > dest.view.size:
        return None
    a, b = (ref.seen_as(ref.view.permute(outputs)) for ref in spanning(contraction))
    if contraction.b_is_one:
        return ApplyEpilog(a, dest, epilog)
    if a.type.is_integer or b.type.is_integer:
        return None
    return ApplyEpilog(a, dest, epilog.with_refs({"b_scale": b}))


def cheapest_arrangement(contraction: Contract, rules: Rules, start: int) -> Arrangement:
    """`start` is the first free byte of the packing buffer."""
    return _Arranger(contraction, rules, start).cheapest()


class _Arranger:
    """Its lists have an entry for each of A, B and D."""

    def __init__(self, contraction: Contract, rules: Rules, start: int) -> None:
        self.contraction, self.rules, self.start = contraction, rules, start
        self.shape, self.outputs = contraction.extents, len(contraction.dest.view.shape)
        a, b = spanning(contraction)
        padding = (0,) * (len(self.shape) - self.outputs)
        self.results = [View(ref.view.offset, self.shape, ref.view.strides + padding) for ref in contraction.results]
        self.refs = [a, b, contraction.dest.seen_as(self.results[0])]
        self.packing = rules.packing(a.type, b.type)

        self.batch, self.m, self.n, self.k = list[int](), list[int](), list[int](), list[int]()
        for axis, (extent, in_a, in_b) in enumerate(zip(self.shape, a.view.strides, b.view.strides)):
            if extent > 1 and axis >= self.outputs:
                self.k.append(axis)
            elif extent > 1:
                (self.batch if bool(in_a) == bool(in_b) else self.m if in_a else self.n).append(axis)

    def cheapest(self) -> Arrangement:
        as_they_lie = self._runs(_NO_PACKING)
        if all(len(runs) == 1 for runs in as_they_lie):
            return self._arranged(_NO_PACKING, as_they_lie, [runs[0] for runs in as_they_lie[1:]])

        machine, sizes = self.rules.nominal, [ref.view.distinct().size for ref in self.refs]
        copying = [packing_seconds(n * ref.type.size, machine) for n, ref in zip(sizes, self.refs)]
        choices = {
            packs: sum(seconds for seconds, is_packed in zip(copying, packs) if is_packed)
            for packs in combinations((False, True), repeat=3)
        }
        choices = dict(sorted(choices.items(), key=lambda each: each[1]))
        if sum(sizes) > _MOST_UNPRICED:
            return self._priced_least(choices)
        options = ((packs, self._runs(packs)) for packs in choices)
        return next(
            self._arranged(packs, runs, matrix)
            for packs, runs in options
            if len(runs[3]) == 1
            for matrix in self._matrices(packs, runs)
            if self._is_one_gemm(packs, runs, matrix)
        )

    def _is_one_gemm(self, packs: Sequence[bool], runs: list[list[Run]], matrix: Sequence[Run]) -> bool:
        """Whether the runs make a strided batch that BLAS takes, as they do with all arrays packed."""
        m, n, k = matrix
        batch = [run for group in runs[:3] for run in group if run and run not in matrix]
        is_contiguous = (
            is_packed or not all(sides) or any(ref.view.strides[run[-1]] == 1 for run in sides)
            for is_packed, ref, sides in zip(packs, self.refs, ((m, k), (k, n), (m, n)))
        )
        return len(batch) <= 1 and all(is_contiguous)

    def _priced_least(self, choices: dict[tuple[bool, ...], float]) -> Arrangement:
        """`choices` has the time of the copies for each choice of arrays to pack, in ascending order."""
        machine, best, least = self.rules.nominal, None, float("inf")
        for packs in choices:
            if choices[packs] + machine.operation_latency >= least:
                break
            runs = self._runs(packs)
            for matrix in self._matrices(packs, runs):
                each = self._arranged(packs, runs, matrix)
                products = each.walked[0].size
                adding = (products - 1) * each.core.dest.nbytes * 2 / machine.memory_bandwidth
                seconds = choices[packs] + products * self.rules.product_seconds(each.core) + adding
                if seconds < least:
                    best, least = each, seconds
        assert best is not None
        return best

    def _views(self, packs: Sequence[bool], operands: Sequence[int]) -> tuple[list[View], list[View]]:
        """The views of those operands that stay as they lie, and of those that are packed, the largest first."""
        staying, packed = list[View](), list[View]()
        for operand in operands:
            (packed if packs[operand] else staying).extend(self.results if operand == 2 else [self.refs[operand].view])
        return staying, sorted(packed, key=lambda view: -view.distinct().size)

    def _runs(self, packs: Sequence[bool]) -> list[list[Run]]:
        """The runs of the batch, of m, of n and of k. A group without axes has one empty run."""
        found = []
        for axes, operands in ((self.batch, (2, 0, 1)), (self.m, (2, 0)), (self.n, (2, 1)), (self.k, (0, 1))):
            if len(axes) < 2:
                found.append([tuple(axes)])
                continue
            staying, packed = self._views(packs, operands)
            runs: list[Run] = []
            for _, axis in sorted(([-abs(view.strides[axis]) for view in staying + packed], axis) for axis in axes):
                extent = self.shape[axis]
                if runs and all(view.strides[runs[-1][-1]] == extent * view.strides[axis] for view in staying):
                    runs[-1] += (axis,)
                else:
                    runs.append((axis,))
            found.append(runs)
        return found

    def _matrices(self, packs: Sequence[bool], runs: list[list[Run]]) -> Iterator[Sequence[Run]]:
        """Runs for m, n and k. The longest fill a kernel's tiles best, and BLAS needs a contiguous one an array."""
        contraction = self.contraction
        staying = [ref.view for ref, is_packed in zip(self.refs, packs) if not is_packed]

        def promising(group: list[Run]) -> list[Run]:
            longest, *others = sorted(group, key=self._extent, reverse=True)
            return [longest, *(run for run in others if any(view.strides[run[-1]] == 1 for view in staying))]

        holds_sums = contraction.epilog == PLAIN and contraction.dest.type is self.packing.sums
        most_walked = _MOST_WALKED if packs[2] or holds_sums or contraction.accumulate else 1
        for matrix in combinations(*map(promising, runs[1:])):
            if self._extent(self.k) <= most_walked * self._extent(matrix[2]):
                yield matrix

    def _extent(self, run: Sequence[int]) -> int:
        return prod([self.shape[axis] for axis in run])

    def _along(self, view: View, runs: Sequence[Run]) -> View:
        """The view with one axis for each run."""
        strides = tuple([view.strides[run[-1]] if run else 0 for run in runs])
        return View(view.offset, tuple(map(self._extent, runs)), strides)

    def _arranged(self, packs: Sequence[bool], runs: list[list[Run]], matrix: Sequence[Run]) -> Arrangement:
        """`matrix` has the runs that become m, n and k."""
        contraction, packing, (m, n, k) = self.contraction, self.packing, matrix
        batch = [run for group in runs[:3] for run in group if run and run not in matrix] or [()]
        walked = [run for run in runs[3] if run != k]
        refs, copies, scratch, end = list(self.refs), list[Operation](), list[Ref](), self.start
        for operand, type_, sides in ((0, packing.a, (m, k)), (1, packing.b, (n, k)), (2, packing.sums, (m, n))):
            if packs[operand]:
                keeps_sides = packing.k_fastest and operand < 2
                refs[operand], end = self._packed(self.refs[operand], type_, [*walked, *batch], sides, keeps_sides, end)
                scratch.append(refs[operand])
                if operand < 2:
                    shape = refs[operand].view.distinct().shape
                    source, dest = _corner(self.refs[operand], shape), _corner(refs[operand], shape)
                    copies.append(Copy(source, dest, rounding=packing.rounding))

        a, b, d = (
            ref.seen_as(self._along(ref.view, [*batch, *sides])) for ref, sides in zip(refs, ((m, k), (k, n), (m, n)))
        )
        epilog, accumulate, finish = contraction.epilog, contraction.accumulate, list[Operation]()
        if packs[2]:
            # Where the product can apply the epilog, a mere copy follows it, and copies permute fastest.
            is_fused = not (walked or epilog.refs) and contraction.dest.type is packing.sums
            sums = d.seen_as(refs[2].view.permute(range(self.outputs)))
            finish.append(ApplyEpilog(sums, contraction.dest, PLAIN if is_fused else epilog, accumulate))
            core = Multiply(a, b, d, epilog if is_fused else PLAIN)
        else:
            views = (self._along(view, [*batch, m, n]) for view in self.results[1:])
            terms = {name: ref.seen_as(view) for (name, ref), view in zip(epilog.refs.items(), views)}
            core = Multiply(a, b, d, epilog.with_refs(terms), accumulate)
        offsets = self._along(refs[0].view, walked), self._along(refs[1].view, walked)
        return Arrangement(copies, merge_batch(core), offsets, finish, scratch, end)

    def _packed(
        self, like: Ref, type_: ElementType, outer: list[Run], sides: tuple[Run, Run], keeps_sides: bool, start: int
    ) -> tuple[Ref, int]:
        """A packed array of matrices, and the first free byte after it. Its fastest side is that of `like`."""
        strides = like.view.strides

        def least_stride(run: Run) -> float:
            return min([abs(strides[axis]) or float("inf") for axis in run], default=float("inf"))

        rows, columns = sides if keeps_sides or least_stride(sides[1]) <= least_stride(sides[0]) else sides[::-1]
        axes = [axis for run in outer if any(strides[axis] for axis in run) for axis in run] + [*rows, *columns]
        shape = tuple([extent if axis in axes else 1 for axis, extent in enumerate(self.shape)])
        order = (*(axis for axis in range(len(shape)) if axis not in axes), *axes)
        packed, end = packed_array(type_, shape, order, start)
        return packed.seen_as(packed.view.broadcast(self.shape)), end


def _corner(ref: Ref, shape: Shape) -> Ref:
    return ref.seen_as(ref.view._replace(shape=shape))
