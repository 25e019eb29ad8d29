"""What the passes share while they rewrite one graph or function body."""

from typing import Dict, Set

from mpcompat.adapter.graphs import Shape
from mpcompat.adapter.registry import has_kernel
from mpcompat.graph.editor import Editor, without_suffixes
from mpcompat.graph.functions import Library
from mpcompat.graph.view import GraphView, Node
from mpcompat.passes.invariants import Invariants
from mpcompat.policy.cost import MOVABLE_WEIGHTS, elements
from mpcompat.policy.decision import Decision, decide, is_candidate
from mpcompat.policy.options import Options
from mpcompat.policy.target import Target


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
        # Products that sum over all iterations of a loop.
        self.deferred: Set[str] = set()
        self.decisions: Dict[str, Decision] = {}

    def seal(self) -> None:
        """Ends a batch: its nodes may be running from now on."""
        self.editor.open.clear()
        self.invariants = Invariants(self.editor)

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

    def worth_moving(self, product: Node, weights: Shape) -> bool:
        """Whether to batch a product of a loop over all iterations, given its weight's shape."""
        if not weights or len(weights) != 2 or not all(weights) or not is_candidate(product):
            return False
        if self.options.keeping(without_suffixes(self.scope + product.name)):
            return False
        return not self.target.weighs_cost or elements(weights) >= MOVABLE_WEIGHTS

    def runs_in_16_bits(self, node: Node, attr: str = "T") -> bool:
        device = self.target.device_type_of(node.device or self.device)
        return has_kernel(node.op, device, self.target.dtype, attr)
