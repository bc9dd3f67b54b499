"""An einsum as a sequence of products, each of one or two operands."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from distgemm.errors import UnsupportedError
from distgemm.layout.indices import Shape
from distgemm.problem import elements as el
from distgemm.problem.elements import ElementType, element_type, narrowest_holding
from distgemm.problem.options import ComputeType, Epilog, MatmulOptions
from distgemm.problem.precision import natural_result
from distgemm.problem.subscripts import Contraction, Subscripts, index_extents


class Pairing(NamedTuple):
    """One product. The einsum's operands are numbered from 0, and the products' results after them."""

    contraction: Contraction
    operands: tuple[int, ...]
    options: MatmulOptions


@lru_cache(maxsize=1024)
def only_product(subscripts: Subscripts) -> Contraction | None:
    """The einsum as one product, if that is best for all shapes and types."""
    inputs, output, text = subscripts
    if len(inputs) == 1:
        return Contraction(inputs[0], None, output, text)
    if len(inputs) > 2 or not inputs[0] or not set(inputs[0]) ^ set(inputs[1]) <= set(output):
        return None
    return Contraction(inputs[0], inputs[1], output, text)


@lru_cache(maxsize=256)
def pairings(
    subscripts: Subscripts,
    shapes: tuple[Shape, ...],
    types: tuple[ElementType, ...],
    options: MatmulOptions,
    result: ElementType | None,
    is_partial: bool,
) -> list[Pairing]:
    """The products of two or more operands. `result` is the type of `out`, if there is one."""
    inputs, output, text = subscripts
    extents, joint = index_extents(inputs, shapes, text), narrowest_holding(*types)
    names_factors = options.type_a is not None or options.type_b is not None or options.fast_accum
    if len(inputs) == 2 and (names_factors or joint.is_integer):
        return [Pairing(Contraction(inputs[0], inputs[1], output, text), (0, 1), options)]
    if names_factors:
        raise UnsupportedError(
            "type_a, type_b and fast_accum are about the two factors of one product; contract the operands in pairs"
        )
    if joint.is_integer:
        raise UnsupportedError(
            "three or more integer operands have products of int32, which distgemm does not multiply; make one "
            "operand float64, which is exact"
        )

    terms, groups = list(inputs), _order(subscripts, extents)
    if len(groups) == 1:
        return [Pairing(Contraction(terms[groups[0][0]], terms[groups[0][1]], output, text), groups[0], options)]
    if result is None and options.type_d is not None:
        result = element_type(options.type_d)
    between = narrowest_holding(natural_result(joint, joint), result or joint).real
    between = el.FLOAT64 if options.compute_type is ComputeType.COMPUTE_64F else between
    are_complex, unused, found = [each.is_complex for each in types], set(range(len(terms))), []
    for number, group in enumerate(groups, 1):
        unused -= set(group)
        needed = set(output).union(*(terms[each] for each in unused))
        terms.append(_kept([terms[each] for each in group], needed) if unused else output)
        are_complex.append(any(are_complex[each] for each in group))
        if unused:
            own = _inner_options(options, between, are_complex[group[0]], are_complex[-1])
        else:
            own = options if result or is_partial else replace(options, type_d=natural_result(joint, joint))
        unused.add(len(terms) - 1)
        b = terms[group[1]] if len(group) > 1 else None
        found.append(Pairing(Contraction(terms[group[0]], b, terms[-1], f"{text}, product {number}"), group, own))
    return found


def _order(subscripts: Subscripts, extents: dict[str, int]) -> list[tuple[int, ...]]:
    """The operands of each product. An index that one operand has alone is summed first, in a product with 1."""
    inputs, output, _ = subscripts
    groups, pending, indices = list[tuple[int, ...]](), list[int](), list[set[str]]()
    for number, term in enumerate(inputs):
        alone = set(term).difference(output, *inputs[:number], *inputs[number + 1 :])
        if any(extents[index] > 1 for index in alone):
            groups.append((number,))
            number = len(inputs) + len(groups) - 1
        pending.append(number)
        indices.append(set(term) - alone)

    for places in _path(indices, output, extents):
        first, *others = [pending[place] for place in sorted(places)]
        pending = [each for place, each in enumerate(pending) if place not in places]
        for other in others:
            # A result is of the first factor's kind, which a plain number should not decide.
            groups.append((other, first) if first < len(inputs) and not inputs[first] else (first, other))
            first = len(inputs) + len(groups) - 1
        pending.append(first)
    return groups


def _path(indices: list[set[str]], output: str, extents: dict[str, int]) -> Sequence[Sequence[int]]:
    """opt_einsum's order. It gets numbers for the indices, since each process orders a set of letters its own way."""
    if len(indices) == 2:
        return [(0, 1)]
    from opt_einsum.paths import auto

    inputs = [frozenset(sorted(map(ord, each))) for each in indices]
    sizes = {ord(index): max(extent, 1) for index, extent in extents.items()}
    path: Sequence[Sequence[int]] = auto(inputs, frozenset(map(ord, output)), sizes)
    return path


def _kept(terms: list[str], needed: set[str]) -> str:
    """The indices of a product's result, in the order of a batch of GEMMs."""
    shared = [index for index in terms[0] if index in terms[-1]]
    return "".join(index for index in dict.fromkeys([*shared, *terms[0], *terms[-1]]) if index in needed)


def _inner_options(options: MatmulOptions, real: ElementType, a_is_complex: bool, is_complex: bool) -> MatmulOptions:
    """The options of a product before the last. Its result, and its sums, have at least the precision of `real`."""
    type_a = (real.complex if a_is_complex else real) if real is el.FLOAT64 else None
    type_d = real.complex if is_complex else real
    return replace(options, type_a=type_a, type_c=None, type_d=type_d, scale_type=None, epilog=Epilog.DEFAULT)
