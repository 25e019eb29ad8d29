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
        add = self._add
        size = add("Abs", tensor, after=self._after)
        if finite_only:
            size = add("Select", add("IsFinite", size), size, add("ZerosLike", size))
        axes = self._constant(operand.shared_axes, "int32", tensor)
        norm = add(rule.reduction, size, axes, keep_dims=True, Tidx="int32")
        # Clearing the mantissa rounds down to a power of two, and turns NaN into inf.
        bits = add("Bitcast", norm, type="int32")
        bits = add("BitwiseAnd", bits, self._constant(_EXPONENT_BITS, "int32", tensor), T="int32")
        power = add("Bitcast", bits, T="int32", type="float32")
        limits = (self._constant(limit, "float32", tensor) for limit in (rule.smallest, _LARGEST))
        power = add("ClipByValue", power, *limits)
        if rule is FIRST:
            return power
        return add("RealDiv", self._constant(SECOND_NORM, "float32", tensor), power)

    def without_idle_examples(self, first: str, second: str, axes: Tuple[int, ...]) -> str:
        """Zeroes the examples of `first` that meet only zeros, lest they set the scale for all.

        A masked or saturated example has no gradient, however large its values are.
        """
        total = self._add(
            "Sum", self._add("Abs", second), self._constant(axes, "int32", second), keep_dims=True
        )
        active = self._add("NotEqual", total, self._constant(0.0, "float32", second))
        active = self._editor.add_shared(self._product, "Cast", active, SrcT="bool", DstT="float32")
        return self._add("Mul", first, active)

    def balanced(self, first: str, second: str, axes: Tuple[int, ...]) -> Tuple[str, str]:
        """Moves each example's magnitude from `second` to `first`, which leaves the product as is.

        Over the steps of a loop, a state may grow by as much as its gradient shrinks.
        """
        power = self.scale(second, Operand(1, axes), FIRST, finite_only=True)
        return self._add("Mul", first, power), self._add("RealDiv", second, power)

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

    def _constant(self, value: Any, dtype: str, near: str) -> str:
        return self._editor.constant(self._product, value, dtype, self._editor.frames.of(near))

    def _add(self, op: str, *inputs: str, **options: Any) -> str:
        return self._editor.add_shared(self._product, op, *inputs, **{"T": "float32", **options})
