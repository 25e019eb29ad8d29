"""What the passes share while they rewrite one graph or function body."""

from typing import Any, Callable, Dict, List, Optional, Set, Tuple

import numpy as np

from mpcompat.adapter import tf
from mpcompat.adapter.graphs import Shape
from mpcompat.adapter.registry import has_kernel
from mpcompat.graph.editor import Editor, without_suffixes
from mpcompat.graph.functions import Library
from mpcompat.graph.rows import flattened
from mpcompat.graph.view import GraphView, Node
from mpcompat.passes.invariants import Invariants
from mpcompat.policy.cost import ASSUMED_SIZE, MOVABLE_WEIGHTS, elements
from mpcompat.policy.decision import Decision, decide, is_candidate
from mpcompat.policy.options import Options
from mpcompat.policy.target import Target

# A tensor that must be fed along with another, and how its value follows from the other's.
Twin = Tuple[str, Callable[[Any], Any]]


def _rounding(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: convert(value).astype(tf.bfloat16.as_numpy_dtype)


class Context:
    def __init__(self, view: GraphView, library: Library, target: Target, options: Options) -> None:
        self.view, self.library, self.target, self.options = view, library, target, options
        self.editor = Editor(view)
        self.invariants = Invariants(self.editor)
        # A function's nodes go by their caller's name, and run on its device.
        self.scope = ""
        self.device = ""
        # The float32 tensors that are a plain cast of a 16-bit one.
        self.widened: Dict[str, str] = {}
        # The additions that join the parts of a split product, which would be rounded if whole.
        self.partial_sums: Set[str] = set()
        # Products that sum over all steps of a loop, with the products that they replace.
        self.deferred: Dict[str, List[str]] = {}
        # The addends that such a product has absorbed.
        self.merged: Dict[str, List[Twin]] = {}
        self.decisions: Dict[str, Decision] = {}
        self._flattened: Optional[Set[str]] = None

    def seal(self) -> None:
        """Ends a batch: its nodes may be running from now on."""
        self.editor.open.clear()
        self.invariants, self._flattened = Invariants(self.editor), None

    def twins(self, tensor: str) -> List[Twin]:
        """What consumers read in place of `tensor`, and so must be fed whenever it is."""
        merged = self.merged.get(tensor, [])
        return merged + [
            (self.widened[name], _rounding(convert))
            for name, convert in [(tensor, np.asarray), *merged]
            if name in self.widened
        ]

    def decide(self, node: Node) -> Decision:
        placed = node._replace(device=node.device or self.device)
        hoisted = [
            tensor
            for tensor in node.inputs
            if self.target.weighs_cost and self.invariants.holds(tensor, node)
        ]
        in_loop = bool(self.editor.frames.of(node.name))
        return decide(
            self.view, placed, self.scope + node.name, self.target, self.options, hoisted, in_loop
        )

    def worth_moving(self, product: Node, invariant: Shape) -> bool:
        """Whether to batch a product of a loop over all iterations, given its weight's shape."""
        if not invariant or 0 in invariant or not is_candidate(product):
            return False
        if self.options.keeping(without_suffixes(self.scope + product.name)):
            return False
        size = elements(invariant, ASSUMED_SIZE["loop"])
        return not self.target.weighs_cost or size >= MOVABLE_WEIGHTS

    def worth_keeping(self, operand: str, weights: Shape) -> bool:
        """Whether one step's operands are small enough to keep for one product of all steps."""
        rows = (self.view.shape(operand) or (None,))[0]
        if rows is not None:
            return rows <= sum(filter(None, weights or ()))
        if self._flattened is None:
            self._flattened = flattened(self.view)
        return operand not in self._flattened

    def device_type(self, node: Node) -> str:
        return self.target.device_type_of(node.device or self.device)

    def runs_in_16_bits(self, node: Node, attr: str = "T") -> bool:
        return has_kernel(node.op, self.device_type(node), self.target.dtype, attr)
