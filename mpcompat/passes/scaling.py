"""Keeps a float16 product in range, by scaling its operands with powers of two.

Along the summed axes, the first operand is scaled to a largest magnitude in [1, 2) and the second
to a sum of magnitudes in [2^13, 2^14). By Hölder's inequality no result or partial sum reaches
2^15, however many terms there are, and small values are lifted clear of underflow.
"""

from typing import Any, NamedTuple, Sequence, Tuple

from mpcompat.graph.editor import Editor
from mpcompat.graph.view import Node
from mpcompat.policy.products import Operand, Step

_EXPONENT_BITS = 0x7F800000


class Rule(NamedTuple):
    reduction: str
    # The scale's range: it and its reciprocal are normal float32 numbers.
    smallest: float
    # One operand is divided and the other multiplied. Grappler would regroup two like
    # operations on the result, and the product of two scales can overflow.
    apply: str
    undo: str


FIRST = Rule("Max", 2.0**-126, "RealDiv", "Mul")
SECOND = Rule("Sum", 2.0**-113, "Mul", "RealDiv")
SECOND_NORM = 2.0**13
_LARGEST = 2.0**126


class Scaler:
    """Adds the scaling nodes for one product."""

    def __init__(self, editor: Editor, product: Node, after: Sequence[str] = ()) -> None:
        self._editor, self._product, self._after = editor, product, tuple(after)

    def scale(self, tensor: str, operand: Operand, rule: Rule, finite_only: bool) -> str:
        """The powers of two for `tensor`, shaped to broadcast against it."""
        add, axes = self._add, operand.shared_axes
        if rule is FIRST and not finite_only and self._editor.frames.of(tensor):
            # One kernel fewer. Outside loops the Abs is better, since other scales share it.
            return self._clipped(self._reduce("Max", self._power(tensor, self._after), axes), rule)
        size = add("Abs", tensor, after=self._after)
        if finite_only:
            size = add("Select", add("IsFinite", size), size, add("ZerosLike", size))
        power = self._clipped(self._power(self._reduce(rule.reduction, size, axes)), rule)
        if rule is FIRST:
            return power
        return add("RealDiv", self._constant(SECOND_NORM, "float32", tensor), power)

    def without_idle_examples(self, value: str, gradient: str, examples: Operand) -> str:
        """Zeroes the examples whose gradient is all zeros, lest they set the scale for all.

        A masked or saturated example has no gradient, however large its values are.
        """
        # The product for the inputs' gradient needs the same maximum.
        largest = self._reduce("Max", self._add("Abs", gradient), examples.shared_axes)
        active = self._add("NotEqual", largest, self._constant(0.0, "float32", gradient))
        active = self._editor.add_shared(self._product, "Cast", active, SrcT="bool", DstT="float32")
        return self._add("Mul", value, self.fit(active, examples.to_result))

    def balanced(self, value: str, gradient: str) -> Tuple[str, str]:
        """Moves each row's magnitude from `gradient` to `value`, which leaves the product as is.

        Over the steps of a loop, a state may grow by as much as its gradient shrinks.
        """
        add = self._add
        largest = self._reduce("Max", add("Abs", gradient), (-1,))
        largest = add("Select", add("IsFinite", largest), largest, add("OnesLike", largest))
        power = self._clipped(self._power(largest), FIRST)
        return add("Mul", value, power), add("RealDiv", gradient, power)

    def apply(self, tensor: str, scale: str, rule: Rule) -> str:
        return self._add(rule.apply, tensor, scale)

    def fit(self, scale: str, steps: Sequence[Step]) -> str:
        """Reshapes an operand's scales to broadcast against the result."""
        for op, argument in steps:
            if op == "Squeeze":
                scale = self._add(op, scale, squeeze_dims=argument)
            else:
                scale = self._add(op, scale, self._constant(argument, "int32", scale))
        return scale

    def _reduce(self, op: str, tensor: str, axes: Tuple[int, ...]) -> str:
        along = self._constant(axes, "int32", tensor)
        return self._add(op, tensor, along, keep_dims=True, Tidx="int32")

    def _power(self, tensor: str, after: Sequence[str] = ()) -> str:
        """Clearing sign and mantissa rounds a magnitude down to a power of two, and NaN to inf."""
        bits = self._add("Bitcast", tensor, after=after, type="int32")
        mask = self._constant(_EXPONENT_BITS, "int32", tensor)
        bits = self._add("BitwiseAnd", bits, mask, T="int32")
        return self._add("Bitcast", bits, T="int32", type="float32")

    def _clipped(self, power: str, rule: Rule) -> str:
        limits = (self._constant(limit, "float32", power) for limit in (rule.smallest, _LARGEST))
        return self._add("ClipByValue", power, *limits)

    def _constant(self, value: Any, dtype: str, near: str) -> str:
        return self._editor.constant(self._product, value, dtype, self._editor.frames.of(near))

    def _add(self, op: str, *inputs: str, **options: Any) -> str:
        return self._editor.add_shared(self._product, op, *inputs, **{"T": "float32", **options})
