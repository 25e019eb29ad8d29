"""TensorFlow's shape functions, asked about one node at a time."""

from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np
from tensorflow.python.framework import smart_cond

from mpcompat.adapter import tf
from mpcompat.adapter.graphs import Shape, as_shape

# Enough for shape arithmetic, and too little for any of a model's own work.
MAX_KNOWN_ELEMENTS = 8


class Value(NamedTuple):
    """What is known of a tensor without running the graph."""

    dtype: Any
    shape: Shape
    content: Optional[Tuple[Any, ...]] = None  # flattened


def known(dtype: Any, array: Any) -> Value:
    return Value(dtype, np.shape(array), tuple(np.ravel(array).tolist()))


def is_small(value: Value) -> bool:
    """Whether a tensor could be a shape, a size or an axis."""
    shape: Any = value.shape
    return (
        value.dtype in (tf.int32, tf.int64, tf.float32, tf.float64)
        and shape is not None
        and None not in shape
        and np.prod(shape) <= MAX_KNOWN_ELEMENTS
    )


class Inference:
    """Remembers its answers, since models repeat a few kinds of node many times."""

    def __init__(self) -> None:
        self._graph = tf.Graph()
        self._stand_ins: Dict[Value, Any] = {}
        self._answers: Dict[Any, List[Value]] = {}

    def outputs(self, op: str, attr: Mapping[str, Any], inputs: Sequence[Value]) -> List[Value]:
        """Raises ValueError if the inputs do not fit the op."""
        attrs = {key: attr[key] for key in sorted(attr) if key[0] != "_"}
        key = (op, tuple(inputs), tuple((k, v.SerializeToString()) for k, v in attrs.items()))
        if key not in self._answers:
            with self._graph.as_default():
                tensors = [self._stand_in(value) for value in inputs]
                made = self._graph.create_op(op, tensors, None, attrs=attrs)
            computable = not made.op_def.is_stateful and all(v.content is not None for v in inputs)
            self._answers[key] = [_value_of(tensor, computable) for tensor in made.outputs]
        return self._answers[key]

    def _stand_in(self, value: Value) -> Any:
        if value not in self._stand_ins:
            self._stand_ins[value] = (
                tf.placeholder(value.dtype, value.shape)
                if value.content is None
                else tf.constant(np.reshape(value.content, value.shape), value.dtype)
            )
        return self._stand_ins[value]


def _value_of(tensor: Any, computable: bool) -> Value:
    value = Value(tensor.dtype.base_dtype, as_shape(tensor.shape))
    array = smart_cond.smart_constant_value(tensor) if computable and _may_be_small(value) else None
    return value if array is None else known(value.dtype, array)


def _may_be_small(value: Value) -> bool:
    # The axes that BroadcastGradientArgs returns have no static length.
    return is_small(value) or (value.dtype == tf.int32 and value.shape == (None,))
