"""An unrolled loop's weight gradient, `Σ aᵀ·g`, becomes one product of the stacked `a` and `g`.

Unlike a loop's tensors, these addends can be fed. A fed addend `t` enters the product as `Iᵀ·t`.
"""

from typing import Any, List, Optional, Tuple

import numpy as np

from mpcompat.graph.variables import variable_behind
from mpcompat.graph.view import Node
from mpcompat.passes.context import Context
from mpcompat.policy.products import sums_over_rows

# With fewer, copying the operands costs about what the additions did.
_FEWEST_ADDENDS = 4

# A product, then the Identity nodes on its way to the sum.
_Route = List[Node]


def merge_unrolled_sums(context: Context) -> None:
    for total in context.editor.open_nodes(["AddN"]):
        if len(total.inputs) >= _FEWEST_ADDENDS and not context.editor.frames.of(total.name):
            _merge(context, context.view.nodes[total.name])


def _merge(context: Context, total: Node) -> None:
    view, editor = context.view, context.editor
    routes = [route for route in (_route(context, total, t) for t in total.inputs) if route]
    # Towers on several devices stay apart.
    if len(routes) < _FEWEST_ADDENDS or len({_placement(route[0]) for route in routes}) > 1:
        return
    first = routes[0][0]
    operands = []
    for parts, original in zip(zip(*(_operands(context, r) for r in routes)), first.inputs):
        axis = editor.constant(first, 0, "int32")
        operands.append(editor.add(first, "ConcatV2", *parts, axis, N=len(parts), T="float32"))
        view.shapes[operands[-1]] = (None, (view.shape(original) or (None,))[-1])
    product = editor.add_like(first._replace(controls=()), operands)
    view.shapes[product] = view.shape(first.name)
    context.deferred[product] = [route[0].name for route in routes]

    merged = {route[-1].name for route in routes}
    addends = [product] + [tensor for tensor in total.inputs if tensor not in merged]
    editor.add(
        total, "AddN", *addends, after=total.controls, name=total.name, N=len(addends), T="float32"
    )
    for route in routes:
        editor.wait_for_inputs(view.nodes[route[0].name])


def _placement(node: Node) -> Tuple[str, ...]:
    return (node.device, *node.colocations())


def _route(context: Context, total: Node, addend: str) -> Optional[_Route]:
    """How an addend that is worth merging reaches the sum, else None."""
    view = context.view
    route = [view.producer(addend)]
    while route[0].op == "Identity":
        route.insert(0, view.producer(route[0].inputs[0]))
    product, shape = route[0], view.shape(route[0].name)
    if not sums_over_rows(product):
        return None
    private = total.inputs.count(addend) == 1 and all(
        node.name in context.editor.open and len(view.consumers(node.name)) == 1 for node in route
    )
    # A variable may have changed by the time that the last addend is ready.
    steady = not any(variable_behind(view, tensor) for tensor in product.inputs)
    if not (private and steady and shape and all(shape) and context.worth_moving(product, shape)):
        return None
    return route if context.worth_keeping(product.inputs[0], shape) else None


def _operands(context: Context, route: _Route) -> Tuple[str, str]:
    """The product's operands, by way of a pair of twins for each name that its result goes by."""
    first, second = route[0].inputs
    for node in route:
        first = context.editor.add(route[0], "Identity", first, after=node.controls, T="float32")
        second = context.editor.add(route[0], "Identity", second, T="float32")
        context.merged[node.name] = [(first, _identity_matrix), (second, np.asarray)]
    return first, second


def _identity_matrix(value: Any) -> Any:
    return np.eye(len(value), dtype=np.float32)
