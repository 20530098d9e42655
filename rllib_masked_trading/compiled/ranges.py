"""Numba's step through a `range`, with one change: its counter is declared never to overflow.

Only then does LLVM know that `for i in range(n)` gives no negative index. Without that, each
`array[i]` tests for one, and a vectorised loop gathers what it could have loaded whole.
"""

from typing import Any

import numba.cpython.rangeobj  # noqa: F401  (the step that is registered last is the one used)
from numba import types
from numba.core.imputils import RefType, iternext_impl, lower_builtin


@lower_builtin("iternext", types.range_iter64_type)
@iternext_impl(RefType.UNTRACKED)
def _step(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    state = context.make_helper(builder, types.range_iter64_type, values[0])
    left = builder.load(state.count)
    result.set_valid(goes_on := builder.icmp_signed(">", left, left.type(0)))
    with builder.if_then(goes_on):
        result.yield_(value := builder.load(state.iter))
        builder.store(builder.sub(left, left.type(1), flags=["nsw"]), state.count)
        builder.store(builder.add(value, state.step, flags=["nsw"]), state.iter)
