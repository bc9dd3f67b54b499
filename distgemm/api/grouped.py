"""`grouped_matmul`: products of unequal shapes, from lists or from rows in groups."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from distgemm.api.communicators import refusing
from distgemm.errors import ArgumentError
from distgemm.grouped.descriptor import integers
from distgemm.grouped.forms import Form, Listed, RowGroups
from distgemm.grouped.lists import read_lists
from distgemm.grouped.tables import bounds
from distgemm.layout.layouts import Layout, Replicated
from distgemm.problem.call import checked_settings
from distgemm.problem.options import MatmulOptions
from distgemm.runtime.adapters import ADAPTERS
from distgemm.runtime.adapters.torch_tensors import untraced, warn_of_dropped_gradient
from distgemm.runtime.arguments import Keywords
from distgemm.runtime.context import context_for
from distgemm.runtime.plan_cache import PlanCache


@untraced
def grouped_matmul(
    a: Any,
    b: Any,
    sizes: Any = None,
    *,
    alpha: complex = 1,
    out: Any = None,
    a_layout: Layout = Replicated(),
    b_layout: Layout = Replicated(),
    options: MatmulOptions = MatmulOptions(),
    stream: Any = None,
    comm: Any = None,
) -> Any:
    """Products of unequal shapes, each times alpha.

    Two lists of matrices give the list of their products. With `sizes`, a's rows lie in consecutive groups of those
    sizes, group g is multiplied by `b[g]`, and the result is one matrix. Under `Sharded(0)` each rank passes its own
    rows with their sizes over all groups, and its own consecutive groups of b:

        y = grouped_matmul(x, w, sizes, a_layout=Sharded(0), b_layout=Sharded(0))
    """
    is_list = isinstance(a, list | tuple) and sizes is None
    context = context_for(comm, next(iter(a), None) if is_list else a)
    dispatcher, arrays, owners = context._dispatcher, [a, b, out], None
    form: Form
    with refusing(context):
        checked_settings(a_layout, b_layout, None, Replicated(), options, "auto")
        if sizes is None:
            form, arrays, owners = read_lists(a, b, out, options, stream, dispatcher.engine)
        elif isinstance(column := integers(sizes, "sizes"), np.ndarray):
            form = RowGroups(column)
        else:
            raise ArgumentError(f"sizes is {column}; pass one size for each group")
    keywords = Keywords(a_layout, b_layout, None, Replicated(), options, "auto", grouping=form, owners=owners)
    result = dispatcher.call(PlanCache(), keywords, (*arrays[:2], None, arrays[2]), alpha, None, stream)
    warn_of_dropped_gradient([*a, *b] if is_list else (a, b))
    if not isinstance(form, Listed):
        return result
    for each in out or ():
        if note_written := ADAPTERS[type(each)].note_written:
            note_written(each)
    return _matrices(result, form) if out is None else out


def _matrices(flat: Any, form: Listed) -> Sequence[Any]:
    rows, columns = form.a.rows, form.b.columns
    places = zip(pairwise(bounds(rows * columns).tolist()), rows.tolist(), columns.tolist())
    return [flat[first:stop].reshape(m, n) for (first, stop), m, n in places]
