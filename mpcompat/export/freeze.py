"""Turns variables into constants."""

from typing import Any, Dict, List

from mpcompat.adapter import tf
from mpcompat.errors import UsageError
from mpcompat.graph.editor import Editor, with_attrs
from mpcompat.graph.functions import Library
from mpcompat.graph.variables import (
    HANDLE_FORWARDERS,
    REFERENCE_FORWARDERS,
    REFERENCE_VARIABLES,
    writers,
)
from mpcompat.graph.view import Node, node_of, reach


def put_constant(editor: Editor, node: Node, value: Any, stored: Any) -> None:
    """Redefines `node` as `value`, which the file holds as `stored`: itself, or in 16 bits."""
    dtype, narrow = tf.as_dtype(value.dtype), tf.as_dtype(stored.dtype)
    if dtype == narrow:
        tensor = tf.make_tensor_proto(value, dtype)
    else:  # make_tensor_proto would spend three bytes on each element
        tensor = tf.make_tensor_proto([], narrow)
        tensor.tensor_shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
        tensor.tensor_content = stored.tobytes()
    constant = editor.add(
        node,
        "Const",
        after=node.controls,
        name=node.name if dtype == narrow else "",
        dtype=narrow.name,
        value=tf.AttrValue(tensor=tensor),
    )
    if dtype != narrow:
        editor.add(node, "Cast", constant, name=node.name, SrcT=narrow.name, DstT=dtype.name)


def read_by_value(editor: Editor, library: Library, variable: Node) -> None:
    """Makes the nodes that take a variable's reference or handle take its value."""
    view, dtype = editor.view, variable.attr["dtype"]
    changes = writers(view, variable, library)
    if changes:
        raise UsageError(
            "The outputs need %r, which changes the variable %r, so they cannot be frozen. Choose "
            "outputs that only read variables, or write a folder in place of a .pb file."
            % (changes[0].name, variable.name)
        )
    by_reference = variable.op in REFERENCE_VARIABLES
    forwarders = REFERENCE_FORWARDERS if by_reference else HANDLE_FORWARDERS
    readers: Dict[str, Node] = {}

    def onward(name: str) -> List[str]:
        users = [user for user in view.users(name) if name in map(node_of, user.inputs)]
        readers.update((user.name, user) for user in users if user.op not in forwarders)
        return [user.name for user in users if user.op in forwarders]

    for name in reach([variable.name], onward) - {variable.name}:
        node = _shapeless(view.nodes[name])
        editor.put(node._replace(op=node.op[3:]) if by_reference else with_attrs(node, T=dtype))
    for reader in () if by_reference else readers.values():
        _read_value(editor, view.nodes[reader.name], variable)


def _shapeless(node: Node) -> Node:
    return node._replace(attr={k: v for k, v in node.attr.items() if k != "_output_shapes"})


def _read_value(editor: Editor, node: Node, variable: Node) -> None:
    dtype = variable.attr["dtype"]

    def redefine(op: str, *more: str, **attrs: Any) -> None:
        editor.add(node, op, *node.inputs, *more, after=node.controls, name=node.name, **attrs)

    if node.op == "ReadVariableOp":
        redefine("Identity", T=dtype)
    elif node.op == "VariableShape":
        redefine("Shape", T=dtype, out_type=node.dtype("out_type") or "int32")
    elif node.op == "ResourceGather":
        skipped = node.get("batch_dims").i
        axis = editor.constant(node, skipped, "int32", editor.frames.of(node.name))
        redefine(
            "GatherV2",
            axis,
            Tparams=dtype,
            Tindices=node.attr["Tindices"],
            Taxis="int32",
            batch_dims=skipped,
        )
    else:
        raise UsageError(
            "%r (%s) takes the variable %r itself and not its value, so it cannot be frozen. Write "
            "a folder in place of a .pb file." % (node.name, node.op, variable.name)
        )
