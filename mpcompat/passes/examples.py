"""Examples share their float16 scales in a weight gradient, so one could drown the others."""

from typing import Dict, List, Tuple

from mpcompat.graph.containers import POPS, before_conds
from mpcompat.graph.editor import without_suffixes
from mpcompat.graph.view import Node, node_of
from mpcompat.passes.context import Context
from mpcompat.passes.scaling import Scaler
from mpcompat.policy.products import EXAMPLES_IN_ROWS, Operand, describe


def values_and_gradients(context: Context, products: List[Node]) -> Dict[str, Tuple[Operand, ...]]:
    """For each weight gradient among `products`, its forward value and then its other operand.

    The forward value is the one that a loop saved, or else the one that was built earlier.
    """
    view = context.view
    order = {name: position for position, name in enumerate(view.nodes)} if products else {}

    def lateness(tensor: str) -> int:
        if view.producer(before_conds(view, tensor)).op in POPS:
            return -1
        name = node_of(view.origin(tensor, ("Switch",)))
        return order.get(without_suffixes(name), order[name])

    found = {}
    for node in products:
        replaced = context.deferred.get(node.name)
        operands = EXAMPLES_IN_ROWS if replaced else describe(view, node).examples
        if operands:
            inputs = view.nodes[replaced[0]].inputs if replaced else node.inputs
            first, second = (lateness(inputs[operand.position]) for operand in operands)
            found[node.name] = operands[::-1] if first > second else operands
    return found


def with_examples_levelled(
    context: Context, node: Node, value_and_gradient: Tuple[Operand, ...]
) -> Node:
    positions = [operand.position for operand in value_and_gradient]
    value, gradient = (node.inputs[position] for position in positions)
    invariants, scaler = context.invariants, Scaler(context.editor, node)
    if any(
        invariants.holds(tensor, node) or invariants.may_change_before(tensor, node)
        for tensor in (value, gradient)
    ):
        return node
    if node.name in context.deferred:
        value, gradient = scaler.balanced(value, gradient)
    else:
        value = scaler.without_idle_examples(value, gradient, value_and_gradient[1])
    replaced = dict(zip(positions, (value, gradient)))
    return node._replace(inputs=tuple(replaced.get(k, t) for k, t in enumerate(node.inputs)))
