"""The part of a product that depends only on a loop's input runs once, before the loop.

In `concat([xs[t], h]) · W`, the rows of `W` that meet `xs[t]` multiply all of `xs` at once.
"""

import itertools
from typing import Any, List, NamedTuple, Optional, Tuple

from mpcompat.graph.containers import handle_users
from mpcompat.graph.view import GraphView, Node
from mpcompat.passes.context import Context

_UNCHANGED = ("Identity", "Switch")
_ENTERED = ("Identity", "Enter")
_INDEXING = ("StridedSlice", "GatherV2")
_MASKS = ("begin", "end", "shrink_axis", "ellipsis", "new_axis")


class _Item(NamedTuple):
    """A matrix of a sequence that comes from outside the loop."""

    sequence: str
    read: str


def hoist_input_products(context: Context) -> None:
    for name in [node.name for node in context.editor.open_nodes(["MatMul"])]:
        node = context.view.nodes[name]
        if len(context.editor.frames.of(name)) == 1 and not node.get("transpose_a").b:
            _hoist(context, node)


def _hoist(context: Context, node: Node) -> None:
    view, editor = context.view, context.editor
    parts, concats = _columns(view, node.inputs[0])
    items = [_item(context, part) for part in parts]
    widths = [(view.shape(part) or (0,))[-1] or 0 for part in parts]
    weights = view.shape(node.inputs[1])
    if not any(items) or not all(widths) or not weights or not all(weights):
        return
    if not (context.worth_moving(node, weights) and context.invariants.holds(node.inputs[1], node)):
        return
    transposed = node.get("transpose_b").b
    outputs, frame = weights[not transposed], editor.frames.of(node.name)
    matrix = context.invariants.outside(node.inputs[1])

    def add(op: str, *inputs: str, shape: Any = None, **options: Any) -> str:
        name = editor.add(node, op, *inputs, **{"T": "float32", **options})
        view.shapes[name] = shape
        return name

    def integers(value: Any, inside: bool = False) -> str:
        return editor.constant(node, value, "int32", frame if inside else ())

    def times_rows(operand: str, first: int, count: int, inside: bool) -> str:
        order = -1 if transposed else 1
        size = (count, outputs)[::order]
        rows = add(
            "Slice",
            matrix,
            integers((first, 0)[::order]),
            integers(size),
            Index="int32",
            shape=size,
        )
        if inside:
            rows = editor.bring(node, rows, "float32", frame)
            view.shapes[rows] = size
        product = editor.add_like(node._replace(controls=()), [operand, rows])
        view.shapes[product] = view.shape(node.name) if inside else (None, outputs)
        return product

    def before_loop(item: _Item, first: int, width: int) -> str:
        flat = add("Reshape", item.sequence, integers((-1, width)), shape=(None, width))
        leading = add(
            "Slice",
            add("Shape", item.sequence),
            integers((0,)),
            integers((2,)),
            T="int32",
            Index="int32",
        )
        shape = add("ConcatV2", leading, integers((outputs,)), integers(0), T="int32", N=2)
        results = add("Reshape", times_rows(flat, first, width, False), shape)
        inside, read = editor.bring(node, results, "float32", frame), view.nodes[item.read]
        if read.op in _INDEXING:
            return editor.add_like(
                read._replace(controls=(read.name,)), (inside,) + read.inputs[1:]
            )
        return editor.add(
            node,
            "GatherV2",
            inside,
            read.inputs[1],
            integers(0, True),
            after=[read.name],
            Tparams="float32",
            Tindices="int32",
            Taxis="int32",
        )

    addends, first = [], 0
    for item, run in itertools.groupby(zip(items, parts, widths), key=lambda entry: entry[0]):
        _, tensors, sizes = zip(*run)
        if item:
            addends += [before_loop(item, first + k * size, size) for k, size in enumerate(sizes)]
        else:
            joined = (
                tensors[0]
                if len(tensors) == 1
                else add(
                    "ConcatV2",
                    *tensors,
                    integers(1, True),
                    N=len(tensors),
                    shape=(view.shape(tensors[0]) or (None,))[:1] + (sum(sizes),),
                )
            )
            addends.append(times_rows(joined, first, sum(sizes), True))
        first += sum(sizes)

    # Waiting for the old inputs keeps the node's branch, its order and the array's own checks.
    waits = [editor.anchor(node, tensor) for tensor in parts + [node.inputs[1]]]
    total = add("AddN", *addends, N=len(addends))
    context.partial_sums.add(total)
    editor.add(
        node,
        "Identity",
        total,
        after=waits + [name for waiting in [node, *concats] for name in waiting.controls],
        name=node.name,
        T="float32",
    )


def _columns(view: GraphView, tensor: str) -> Tuple[List[str], List[Node]]:
    """The matrices that stand side by side in `tensor`, and the nodes that join them."""
    parts, concats, todo = [], [], [tensor]
    while todo:
        part = todo.pop()
        node = view.producer(part)
        if node.op == "ConcatV2" and view.constant(node.inputs[-1]) in (1, -1):
            concats.append(node)
            todo += reversed(node.inputs[:-1])
        else:
            parts.append(part)
    return parts, concats


def _item(context: Context, tensor: str) -> Optional[_Item]:
    view = context.view
    read = view.producer(view.origin(tensor, _UNCHANGED))
    if read.op in _INDEXING:
        holds = context.invariants.holds
        if not _takes_whole_rows(view, read) or not holds(read.inputs[0], read):
            return None
        if holds(read.name, read):  # the same item on every iteration
            return None
        return _Item(context.invariants.outside(read.inputs[0]), read.name)
    sequence = _unstacked(view, read)
    if not sequence or context.editor.frames.of(sequence):
        return None
    changes = context.invariants.may_change_before(sequence, read)
    return None if changes else _Item(sequence, read.name)


def _takes_whole_rows(view: GraphView, read: Node) -> bool:
    """Whether `read` is an `xs[t]` or `xs[:, t]`."""
    if len(view.shape(read.inputs[0]) or ()) != 3 or len(view.shape(read.name) or ()) != 2:
        return False
    if read.op == "GatherV2":
        return view.constant(read.inputs[2]) in (0, 1) and not read.get("batch_dims").i
    begin, end, shrunk, *others = (read.get(kind + "_mask").i for kind in _MASKS)
    strides = view.constant(read.inputs[3])
    if shrunk not in (1, 2) or any(others) or strides is None:
        return False
    return len(strides) < 3 or bool(begin & end & 0b100 and strides[2] == 1)


def _unstacked(view: GraphView, read: Node) -> Optional[str]:
    """The tensor whose items fill the array that `read` reads."""
    if read.op not in ("TensorArrayReadV3", "TensorListGetItem"):
        return None
    # A loop variable's Merge ends this walk, so the array is the same on every iteration.
    state = read.inputs[2 if read.op == "TensorArrayReadV3" else 0]
    source = view.producer(view.origin(state, _ENTERED + ("Switch",)))
    if source.op == "TensorListFromTensor":
        return source.inputs[0]
    unstacks = source.op == "TensorArrayScatterV3" and _fills_in_order(view, source, read)
    return source.inputs[2] if unstacks else None


def _fills_in_order(view: GraphView, scatter: Node, read: Node) -> bool:
    """Whether `scatter` is the array's `unstack`, and nothing else writes to it."""
    indices, array = view.producer(scatter.inputs[1]), view.producer(scatter.inputs[0])
    if indices.op != "Range" or array.op != "TensorArrayV3":
        return False
    users = handle_users(view, scatter.inputs[0])
    writers = [n for n in users if n.op.startswith(("TensorArrayWrite", "TensorArrayScatter"))]
    start, _, stride = map(view.constant, indices.inputs)
    return start == 0 and stride == 1 and writers == [scatter] and read in users
