"""A roofline estimate of whether a product gains from 16 bits."""
import functools
import operator
from typing import Iterable, NamedTuple, Optional

from mpcompat.graph.view import GraphView, Node
from mpcompat.policy.products import Product

# Stands in for a size that is known only at run time.
ASSUMED_SIZE = 256
# A smaller weight stays in cache, and moving its product out of a loop only adds ops.
MOVABLE_WEIGHTS = 256 * 256


class Roofline(NamedTuple):
    float32_flops: float
    half_flops: float
    bytes_per_second: float
    seconds_per_op: float


# Two Zen 5 cores, and a V100. Only the ratios within a row matter.
ROOFLINES = {
    "CPU": Roofline(280e9, 590e9, 30e9, 3e-6),
    "GPU": Roofline(14e12, 90e12, 800e9, 5e-6),
}


class Overhead(NamedTuple):
    """What converting one operand or one result costs."""

    bytes_per_element: int
    ops: int


OVERHEADS = {"bfloat16": Overhead(6, 1), "float16": Overhead(26, 6)}


def elements(sizes: Iterable[Optional[int]]) -> int:
    return functools.reduce(operator.mul, (ASSUMED_SIZE if s is None else s for s in sizes), 1)


def multiply_adds(view: GraphView, node: Node, product: Product) -> Optional[int]:
    """Roughly how many terms a product sums in all; None if a rank is unknown."""
    result, second = view.shape(node.name), view.shape(node.inputs[product.second.position])
    if result is None or second is None:
        return None
    return elements(result) * elements(second[axis] for axis in product.second.shared_axes)


def gains(
    view: GraphView, node: Node, product: Product, converted: Iterable[str], device_type: str,
    dtype: str,
) -> bool:
    """Whether the faster product pays for converting the `converted` tensors on every call."""
    work = multiply_adds(view, node, product)
    if work is None:
        return True
    device, overhead = ROOFLINES[device_type], OVERHEADS[dtype]
    saved = 2 * work * (1 / device.float32_flops - 1 / device.half_flops)
    spent = sum(
        elements(view.shape(tensor) or ()) * overhead.bytes_per_element / device.bytes_per_second
        + overhead.ops * device.seconds_per_op
        for tensor in converted
    )
    return saved > spent
