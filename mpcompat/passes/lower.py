"""Lowers each product on its own: 16-bit operands in, float32 out under the node's own name."""

from typing import NamedTuple, Optional

from mpcompat.graph.editor import with_attrs, without_suffixes
from mpcompat.graph.view import Node
from mpcompat.passes import scaling
from mpcompat.passes.context import Context
from mpcompat.passes.examples import values_and_gradients, with_examples_levelled
from mpcompat.policy.decision import REASON_ATTR, is_candidate
from mpcompat.policy.products import ALL_PRODUCTS, Operand, Product, describe, type_attrs


class _Converted(NamedTuple):
    tensor: str
    scale: Optional[str]  # shaped to fit the result


def lower_products(context: Context) -> None:
    view, editor = context.view, context.editor
    # Rule on all of them first, while the graph still has the user's shape.
    products = [node for node in editor.open_nodes(ALL_PRODUCTS) if is_candidate(node)]
    rulings = {node.name: context.decide(node) for node in products}
    scaled = [node for node in products if rulings[node.name].dtype == "float16"]
    examples = values_and_gradients(context, scaled)
    for name, decision in rulings.items():
        # A product that was moved out of its loop comes later, and speaks for the original.
        context.decisions[decision.node] = decision
        for replaced in context.deferred.get(name, ()):
            original = without_suffixes(context.scope + replaced)
            context.decisions[original] = decision._replace(node=original)
        node = with_attrs(view.nodes[name], **{REASON_ATTR: decision.reason.encode()})
        if decision.dtype == "float32":
            editor.put(node)
            continue
        product = describe(view, node)
        if name in examples:
            node = with_examples_levelled(context, node, examples[name])
        _lower(context, node, product)


def _lower(context: Context, node: Node, product: Product) -> None:
    editor, dtype = context.editor, context.target.dtype
    # A CPU kernel would otherwise rearrange a transposed weight on every iteration.
    upright = (
        node.get("transpose_b").b
        and context.device_type(node) == "CPU"
        and context.invariants.holds(node.inputs[1], node)
    )
    first = _convert(context, node, product, product.first, scaling.FIRST)
    second = _convert(context, node, product, product.second, scaling.SECOND, upright)
    if upright:
        node = with_attrs(node, transpose_b=False)
    inputs = list(node.inputs)
    inputs[product.first.position], inputs[product.second.position] = first.tensor, second.tensor
    half = editor.add_like(node, inputs, **dict.fromkeys(type_attrs(node), dtype))

    if first.scale and second.scale:
        result = editor.add(node, "Cast", half, SrcT=dtype, DstT="float32")
        # In this order the value in between is bounded by the second operand's own norm.
        result = editor.add(node, scaling.SECOND.undo, result, second.scale, T="float32")
        editor.add(node, scaling.FIRST.undo, result, first.scale, name=node.name, T="float32")
    else:
        editor.add(node, "Cast", half, name=node.name, SrcT=dtype, DstT="float32")
        context.widened[node.name] = half
    editor.redirect_controls(node.name, [half])


def _convert(
    context: Context,
    node: Node,
    product: Product,
    operand: Operand,
    rule: scaling.Rule,
    transpose: bool = False,
) -> _Converted:
    editor, dtype = context.editor, context.target.dtype
    tensor, waits, after = node.inputs[operand.position], [], []
    hoisted = context.invariants.holds(tensor, node)
    if hoisted:
        waits = [editor.anchor(node, tensor)]
        tensor = context.invariants.outside(tensor)
    elif context.invariants.may_change_before(tensor, node):
        # A reference variable's value is whatever its buffer holds when the product starts.
        other = product.second if operand is product.first else product.first
        arrived = editor.add_shared(node, "Identity", node.inputs[other.position], T="float32")
        after = [arrived, *node.controls]

    scale = None
    if dtype == "float16":
        scaler = scaling.Scaler(editor, node, after)
        scale = scaler.scale(tensor, operand, rule, product.windowed)
        tensor, after = scaler.apply(tensor, scale, rule), []
        scale = scaler.fit(scale, operand.to_result)
    tensor = editor.add_shared(node, "Cast", tensor, after=after, SrcT="float32", DstT=dtype)
    if transpose:
        axes = editor.constant(node, (1, 0), "int32")
        tensor = editor.add_shared(node, "Transpose", tensor, axes, T=dtype)

    if hoisted:
        frame = editor.frames.of(node.name)
        tensor = editor.bring(node, tensor, dtype, frame)
        # Waiting for the original keeps the product's branch and its ordering. The edge ends
        # here, because TensorFlow fuses no product that has one.
        tensor = editor.add_shared(node, "Identity", tensor, after=waits, T=dtype)
        scale = scale and editor.bring(node, scale, "float32", frame)
    return _Converted(tensor, scale)
