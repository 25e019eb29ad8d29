"""A loop's `sum += aᵀ·g` becomes one product of the collected `a` and `g`.

The sum is the gradient of a weight, or of an attention's memory: a matrix for each example.
"""

from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

from mpcompat.adapter import tf
from mpcompat.adapter.graphs import Shape
from mpcompat.graph.containers import before_conds, popped_from
from mpcompat.graph.frames import LoopVariable, loop_variable
from mpcompat.graph.sums import Term, addends, is_zeros, only_summed
from mpcompat.graph.view import GraphView, Node
from mpcompat.passes.context import Context
from mpcompat.passes.outer_products import outer_product, rows_of_step, sum_of_outer_products
from mpcompat.policy.products import sums_over_rows


class _Deferred(NamedTuple):
    term: Term
    product: Node
    shape: Tuple[Optional[int], ...]


def defer_loop_sums(context: Context) -> None:
    for exit_node in context.editor.open_nodes(["Exit"]):
        variable = loop_variable(context.view, exit_node)
        if variable and exit_node.dtype() == "float32" and only_summed(context.view, variable):
            _defer(context, variable)


def _defer(context: Context, variable: LoopVariable) -> None:
    view, editor = context.view, context.editor
    initial, loop_cond, beside = variable.enter.inputs[0], variable.switch.inputs[1], variable.exit
    terms = addends(view, variable.next_iteration)
    own = [term for term in terms if term.tensor == variable.in_body]
    found = {term: _deferrable(context, term, view.shape(initial)) for term in terms}
    products = [deferred for deferred in map(found.get, terms) if deferred]
    rest = [term for term in terms if not found[term] and term not in own]
    if len(own) != 1 or not products or any(term.zeros for term in own + rest):
        return

    # The old variable stays, unused: nodes that are added later may still refer to it.
    from_zero = not rest and is_zeros(view, initial)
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
    totals += [_after_loop(context, deferred, initial, start, loop_cond) for deferred in products]
    for term, product, _ in products:
        editor.wait_for_inputs(view.nodes[product.name], instead_of=[term.tensor])
    total = _sum(context, beside, totals)
    editor.add(beside, "Identity", total, after=[remainder], name=beside.name, T="float32")


def _after_loop(
    context: Context, deferred: _Deferred, initial: str, start: List[str], loop_cond: str
) -> str:
    editor, product = context.editor, deferred.product
    if product.op == "MatMul":
        operands = [
            _collect(context, deferred, tensor, (None, width), start, loop_cond)
            for tensor, width in zip(product.inputs, deferred.shape)
        ]
        total = editor.add_like(product._replace(controls=()), operands)
    else:
        first, second = (
            _collect(context, deferred, tensor, (None,), start, loop_cond)
            for tensor in rows_of_step(editor, product)
        )
        total = sum_of_outer_products(editor, product, first, second, initial, deferred.shape)
    context.view.shapes[total] = deferred.shape
    context.deferred[total] = [product.name]
    return total


def _triggers(context: Context, zeros: str) -> List[str]:
    """What a tensor of zeros waits for. Waiting for the same spares filling it."""
    node = context.view.producer(zeros)
    if node.op == "Switch":
        return [context.editor.anchor(node, zeros)]
    return [context.editor.anchor(node, tensor) for tensor in node.inputs] + list(node.controls)


def _sum(context: Context, beside: Node, tensors: List[str], waits: Sequence[str] = ()) -> str:
    total = context.editor.add(beside, "Identity", tensors[0], after=waits, T="float32")
    for addend in tensors[1:]:
        total = context.editor.add(beside, "Add", total, addend, T="float32")
    return total


def _deferrable(context: Context, term: Term, sum_shape: Shape) -> Optional[_Deferred]:
    """The product behind an addend, if it is worth deferring."""
    view = context.view
    outer = outer_product(view, term.tensor)
    node = outer or view.producer(term.tensor)
    if not (outer or sums_over_rows(node)):
        return None
    shape = _agreed_shape(view, term.tensor, sum_shape)
    if not shape or len(shape) != (3 if outer else 2) or not shape[-1] or not (outer or shape[0]):
        return None
    if node.name not in context.editor.open or not context.worth_moving(node, shape):
        return None
    # Collecting takes memory for every iteration. A backward pass has paid that already,
    # unless it swaps from a GPU to the host; a streaming sum has not.
    stacks = [popped_from(view, before_conds(view, tensor)) for tensor in node.inputs]
    may_swap = context.device_type(node) != "CPU"
    saved = [s.push for s in stacks if s and not (may_swap and s.push.get("swap_memory").b)]
    if not saved:
        return None
    kept = [] if outer else [node.inputs[0]] + [push.inputs[1] for push in saved]
    small = all(context.worth_keeping(operand, shape) for operand in kept)
    return _Deferred(term, node, shape) if small else None


def _agreed_shape(view: GraphView, addend: str, sum_shape: Shape) -> Shape:
    """All that is known of the shape that an addend and its sum share; None if they may not."""
    shapes = [shape for shape in (view.shape(addend), sum_shape) if shape is not None]
    sizes = [set(along) - {None} for along in zip(*shapes)]
    if len(set(map(len, shapes))) != 1 or any(len(known) > 1 for known in sizes):
        return None
    return tuple(next(iter(known), None) for known in sizes)


def _collect(
    context: Context,
    deferred: _Deferred,
    tensor: str,
    shape: Tuple[Optional[int], ...],
    start: List[str],
    loop_cond: str,
) -> str:
    """The values of `tensor` from all iterations that computed the term, joined along axis 0."""
    editor, (term, product, _) = context.editor, deferred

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
        editor.constant(product, (-1,) + shape[1:], "int32", frame),
        editor.constant(product, -1, "int32", frame),
        after=start,
        element_dtype="float32",
        shape_type="int32",
    )
    rows = editor.loop_variable(product, empty, "variant", loop_cond, (), step)
    element_shape = tf.AttrValue(shape=tf.TensorShape(shape).as_proto())
    joined = add("TensorListConcat", rows, element_dtype="float32", element_shape=element_shape)
    context.view.shapes[joined] = shape
    return joined
