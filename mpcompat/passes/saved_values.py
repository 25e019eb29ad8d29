"""A loop saves the 16-bit copy for its backward pass, when that is all the pass will use."""

from mpcompat.graph.containers import CREATORS, POPS, Stack, stack_of
from mpcompat.graph.editor import with_attrs
from mpcompat.graph.view import Node, output
from mpcompat.passes.context import Context


def narrow_saved_values(context: Context) -> None:
    # Last first: narrowing the lists of a deferred sum frees the stacks that fill them.
    for creator in reversed(context.editor.open_nodes(CREATORS)):
        if creator.dtype(_type_attr(creator)) == "float32":
            stack = stack_of(context.view, creator.name)
            if stack and _only_narrowed(context, stack):
                _narrow(context, stack)


def _type_attr(node: Node) -> str:
    return {"StackV2": "elem_type", "StackPushV2": "T", "StackPopV2": "elem_type"}.get(
        node.op, "element_dtype"
    )


def _value(reader: Node) -> str:
    return output(reader.name, POPS.get(reader.op, 0))


def _only_narrowed(context: Context, stack: Stack) -> bool:
    view = context.view
    members = [stack.creator, stack.push] + stack.readers
    users = [user for reader in stack.readers for user in view.consumers(_value(reader))]
    # A StackPushV2 returns its input, too.
    echoed = stack.push.op == "StackPushV2" and view.consumers(stack.push.name)
    return (
        bool(users)
        and not echoed
        and all(user.op == "Cast" and user.dtype("DstT") == context.target.dtype for user in users)
        and all(node.name in context.editor.open for node in members + users)
        and all(context.runs_in_16_bits(node, attr=_type_attr(node)) for node in members)
        # A weight is pushed by reference and converted outside the loop.
        and not context.invariants.holds(stack.push.inputs[1], stack.push)
    )


def _narrow(context: Context, stack: Stack) -> None:
    editor, dtype = context.editor, context.target.dtype
    handle, value = stack.push.inputs
    half = editor.add_shared(stack.push, "Cast", value, SrcT="float32", DstT=dtype)
    for node in [stack.creator, stack.push._replace(inputs=(handle, half))] + stack.readers:
        editor.put(with_attrs(node, **{_type_attr(node): dtype}))
    for reader in stack.readers:
        for cast in context.view.consumers(_value(reader)):
            editor.add(cast, "Identity", *cast.inputs, after=cast.controls, name=cast.name, T=dtype)
