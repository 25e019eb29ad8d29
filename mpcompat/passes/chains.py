"""Values stay in bfloat16 on their way from one product to the next.

This wires consumers past float32 names. A run that feeds such a name must also feed its 16-bit
twin, which `Context.twins` gives.
"""

from typing import Dict, Iterator, List, Set, Tuple

from mpcompat.graph.editor import is_added, without_suffixes
from mpcompat.graph.view import Node, node_of, reach
from mpcompat.passes.context import Context

# Ops that only move or select values, so that 16 bits lose nothing: their data inputs.
_EXACT: Dict[str, slice] = {
    **dict.fromkeys(
        [
            "Identity",
            "Reshape",
            "Transpose",
            "Squeeze",
            "ExpandDims",
            "Slice",
            "StridedSlice",
            "Pad",
            "Relu",
            "Relu6",
            "MaxPool",
            "GatherV2",
            "Enter",
        ],
        slice(0, 1),
    ),
    "ConcatV2": slice(0, -1),
    "ReluGrad": slice(0, 2),
    "Relu6Grad": slice(0, 2),
}
# Rounds once more, so it is narrowed only if products would round its result anyway.
# That lets TensorFlow fuse it with the product before it.
_ROUNDING = "BiasAdd"
# These read at most the sign of a value.
_INDIFFERENT = {"Shape", "ShapeN", "ReluGrad"}


def narrow_chains(context: Context) -> None:
    view, editor = context.view, context.editor
    casts = [node for node in editor.open_nodes(["Cast"]) if _narrows(context, node)]
    ends = [node_of(cast.inputs[0]) for cast in casts] + sorted(
        context.partial_sums & set(editor.open)
    )
    wanted = reach(ends, lambda name: map(node_of, _data(context, view.nodes[name])))

    todo = [name for name in editor.open if name in context.widened]
    while todo:
        tensor = todo.pop()
        for user in view.consumers(tensor):
            if user.name not in editor.open:
                continue
            if _narrows(context, user):
                editor.redirect(user.name, context.widened[tensor])
            elif user.op in ("Shape", "ShapeN"):
                _measure_twins(context, user)
            elif _may_narrow(context, user, wanted):
                _narrow(context, user)
                todo.append(user.name)


def _type_attr(node: Node) -> str:
    return "Tparams" if node.op == "GatherV2" else "T"


def _data(context: Context, node: Node) -> Tuple[str, ...]:
    """The inputs that become 16-bit with the node; none if it must stay float32."""
    if node.name in context.partial_sums and node.op == "AddN":
        return node.inputs
    # A user's Enter may have float32 consumers, which would then cast on every iteration.
    if node.op == "Enter" and not (node.get("is_constant").b and is_added(node)):
        return ()
    return node.inputs[:1] if node.op == _ROUNDING else node.inputs[_EXACT.get(node.op, slice(0))]


def _narrows(context: Context, node: Node) -> bool:
    """Whether this is a cast that the rewrite put before a product."""
    return (
        node.op == "Cast"
        and node.dtype("DstT") == context.target.dtype
        and not node.controls
        and is_added(node)
    )


def _may_narrow(context: Context, node: Node, wanted: Set[str]) -> bool:
    return (
        node.name in wanted
        and bool(_data(context, node))
        and all(tensor in context.widened for tensor in _data(context, node))
        and context.runs_in_16_bits(node, attr=_type_attr(node))
        and not context.options.keeping(without_suffixes(context.scope + node.name))
        and (node.op != _ROUNDING or _rounded_anyway(context, node))
    )


def _rounded_anyway(context: Context, node: Node) -> bool:
    ends: List[Node] = []

    def onward(tensor: str) -> Iterator[str]:
        users = context.view.consumers(tensor)
        if not users:  # there to be fetched
            ends.append(context.view.producer(tensor))
        for user in users:
            if user.op in _INDIFFERENT:
                continue
            if tensor in _data(context, user) and user.op != _ROUNDING:
                yield user.name
            else:
                ends.append(user)

    reach([node.name], onward)
    return all(_narrows(context, end) for end in ends)


def _narrow(context: Context, node: Node) -> None:
    editor, dtype = context.editor, context.target.dtype
    data = _data(context, node)
    inputs = [context.widened[tensor] for tensor in data] + list(node.inputs[len(data) :])
    if node.op == _ROUNDING:
        inputs[1] = editor.add_shared(node, "Cast", inputs[1], SrcT="float32", DstT=dtype)
    half = context.widened[node.name] = editor.add_like(node, inputs, **{_type_attr(node): dtype})
    editor.add(node, "Cast", half, name=node.name, SrcT=dtype, DstT="float32")
    editor.redirect_controls(node.name, [half])


def _measure_twins(context: Context, node: Node) -> None:
    """Takes shapes from 16-bit twins, so that no float32 copy is made for its shape alone."""
    editor, out_type = context.editor, node.dtype("out_type") or "int32"
    shapes = [
        editor.add(
            node,
            "Shape",
            context.widened.get(tensor, tensor),
            after=node.controls,
            T=context.target.dtype if tensor in context.widened else "float32",
            out_type=out_type,
        )
        for tensor in node.inputs
    ]
    editor.add(node, "IdentityN", *shapes, name=node.name, T=(out_type,) * len(shapes))
