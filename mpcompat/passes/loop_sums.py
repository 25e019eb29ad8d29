"""A loop's weight gradient, `sum += aᵀ·g`, becomes one product of the collected `a` and `g`."""

from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

from mpcompat.adapter import tf
from mpcompat.adapter.graphs import Shape
from mpcompat.graph.containers import popped_from
from mpcompat.graph.frames import LoopVariable, loop_variable
from mpcompat.graph.view import GraphView, Node
from mpcompat.passes.context import Context

_SUMS = ("Add", "AddV2", "AddN", "Identity")


class _Term(NamedTuple):
    """One addend of a loop's sum."""

    tensor: str
    # The nodes that the sum waits for on the way from this addend, each in its own branch.
    # Innermost first; every entry but the last ends in a cond whose other branch adds `zeros`.
    waits: Tuple[Tuple[str, ...], ...] = ((),)
    zeros: Tuple[str, ...] = ()


def defer_loop_sums(context: Context) -> None:
    for exit_node in context.editor.open_nodes(["Exit"]):
        variable = loop_variable(context.view, exit_node)
        if variable and exit_node.dtype() == "float32" and _only_summed(context.view, variable):
            _defer(context, variable)


def _defer(context: Context, variable: LoopVariable) -> None:
    view, editor = context.view, context.editor
    initial, loop_cond, beside = variable.enter.inputs[0], variable.switch.inputs[1], variable.exit
    terms = _addends(view, variable.next_iteration)
    own = [term for term in terms if term.tensor == variable.in_body]
    shapes = {term: _deferrable(context, term, view.shape(initial)) for term in terms}
    products = [term for term in terms if shapes[term]]
    rest = [term for term in terms if not shapes[term] and term not in own]
    if len(own) != 1 or not products or any(term.zeros for term in own + rest):
        return

    # The old variable stays, unused: nodes that are added later may still refer to it.
    from_zero = not rest and _is_zeros(view, initial)
    # With nothing left to add up, a scalar goes round, only to keep what the sum waited for.
    carried = editor.constant(beside, 0.0, "float32", editor.frames.of(initial))
    waits = [name for term in own + rest for name in term.waits[0]]
    # The new variables begin when the sum does, so in the same branch and the same outer iteration.
    start = list(variable.enter.controls) + (
        _triggers(context, initial) if from_zero else [editor.anchor(beside, initial)]
    )
    remainder = editor.loop_variable(
        beside,
        carried if from_zero else initial,
        "float32",
        loop_cond,
        start,
        lambda total: _sum(context, beside, [total] + [term.tensor for term in rest], waits),
    )
    totals = [] if from_zero else [remainder]
    for term in products:
        product = view.producer(term.tensor)
        operands = [
            _collect(context, term, tensor, width, start, loop_cond)
            for tensor, width in zip(product.inputs, shapes[term] or ())
        ]
        totals.append(editor.add_like(product._replace(controls=()), operands))
        view.shapes[totals[-1]] = shapes[term]
        context.deferred.add(totals[-1])
    for term in products:
        # What waited for the product now waits for its operands, or it would still run.
        product = view.producer(term.tensor)
        ready = [editor.anchor(product, tensor) for tensor in product.inputs]
        editor.redirect_controls(product.name, ready + list(product.controls))
    total = _sum(context, beside, totals)
    editor.add(beside, "Identity", total, after=[remainder], name=beside.name, T="float32")


def _triggers(context: Context, zeros: str) -> List[str]:
    """What a tensor of zeros waits for. Waiting for the same spares filling it."""
    node = context.view.producer(zeros)
    if node.op == "Switch":
        return [context.editor.anchor(node, zeros)]
    return [context.editor.anchor(node, tensor) for tensor in node.inputs] + list(node.controls)


def _sum(context: Context, beside: Node, addends: List[str], waits: Sequence[str] = ()) -> str:
    total = context.editor.add(beside, "Identity", addends[0], after=waits, T="float32")
    for addend in addends[1:]:
        total = context.editor.add(beside, "Add", total, addend, T="float32")
    return total


def _only_summed(view: GraphView, variable: LoopVariable) -> bool:
    """Whether the running sum goes nowhere but into the next iteration's."""
    tensor = variable.in_body
    if len(view.users(variable.merge.name)) > 1:
        return False
    while True:
        users = view.consumers(tensor)
        if len(users) != 1 or users[0].op not in _SUMS:
            return users == [variable.next_iteration]
        tensor = users[0].name


def _addends(view: GraphView, end: Node) -> List[_Term]:
    terms, todo = [], [_Term(end.inputs[0], (end.controls,))]
    while todo:
        term = todo.pop()
        node = view.producer(term.tensor)
        waits = (term.waits[0] + node.controls,) + term.waits[1:]
        zeros = [tensor for tensor in node.inputs if node.op == "Merge" and _is_zeros(view, tensor)]
        if node.op in _SUMS:
            todo += [_Term(tensor, waits, term.zeros) for tensor in node.inputs]
        elif len(zeros) == 1 and len(node.inputs) == 2:
            (taken,) = (tensor for tensor in node.inputs if tensor not in zeros)
            todo.append(_Term(taken, ((),) + waits, (zeros[0],) + term.zeros))
        else:
            terms.append(term)
    return terms


def _is_zeros(view: GraphView, tensor: str) -> bool:
    node = view.producer(view.origin(tensor, ("Identity", "Switch")))
    if node.op == "ZerosLike":
        return True
    value = view.constant(node.inputs[1] if node.op == "Fill" else node.name)
    return value is not None and not value.any()


def _deferrable(context: Context, term: _Term, sum_shape: Shape) -> Shape:
    """The shape of an addend that is worth deferring, else None."""
    view = context.view
    node = view.producer(term.tensor)
    if node.op != "MatMul" or not node.get("transpose_a").b or node.get("transpose_b").b:
        return None
    candidates = [s for s in (view.shape(term.tensor), sum_shape) if s is not None]
    if any(len(shape) != 2 for shape in candidates):
        return None
    sizes = [{shape[axis] for shape in candidates} - {None} for axis in (0, 1)]
    if any(len(known) != 1 for known in sizes):
        return None
    shape = tuple(known.pop() for known in sizes)
    if node.name not in context.editor.open or not context.worth_moving(node, shape):
        return None
    # Collecting takes memory for every iteration. A backward pass has paid that already,
    # unless it swaps to the host; a streaming sum has not.
    passed = ("Identity", "Switch", "OptionalGetValue")
    stacks = [popped_from(view, view.origin(tensor, passed)) for tensor in node.inputs]
    if not any(stack and not stack.push.get("swap_memory").b for stack in stacks):
        return None
    rows = (view.shape(node.inputs[0]) or (None,))[0]
    return None if rows and rows > sum(filter(None, shape)) else shape


def _collect(
    context: Context,
    term: _Term,
    tensor: str,
    width: Optional[int],
    start: List[str],
    loop_cond: str,
) -> str:
    """The rows of `tensor` from all iterations that computed the term, as one matrix."""
    editor, product = context.editor, context.view.producer(term.tensor)

    def add(op: str, *inputs: str, **options: Any) -> str:
        return editor.add(product, op, *inputs, **options)

    def step(rows: str) -> str:
        # Waiting for both operands keeps the push in the product's branch.
        ready = [editor.anchor(product, operand) for operand in product.inputs]
        pushed = add(
            "TensorListPushBack",
            rows,
            tensor,
            element_dtype="float32",
            after=ready + list(product.controls + term.waits[0]),
        )
        for zeros, waits in zip(term.zeros, term.waits[1:]):
            skipped = add("Identity", rows, after=[editor.anchor(product, zeros)], T="variant")
            pushed = add("Merge", pushed, skipped, N=2, T="variant")
            pushed = add("Identity", pushed, after=waits, T="variant")
        return pushed

    frame = editor.frames.of(loop_cond)[:-1]
    empty = add(
        "EmptyTensorList",
        editor.constant(product, (-1, width), "int32", frame),
        editor.constant(product, -1, "int32", frame),
        after=start,
        element_dtype="float32",
        shape_type="int32",
    )
    rows = editor.loop_variable(product, empty, "variant", loop_cond, (), step)
    element_shape = tf.AttrValue(shape=tf.TensorShape([None, width]).as_proto())
    matrix = add("TensorListConcat", rows, element_dtype="float32", element_shape=element_shape)
    context.view.shapes[matrix] = (None, width)
    return matrix
