"""Which tensors of a run share their memory."""

from typing import Dict, Optional, Tuple

from mpcompat.adapter.graphs import split_tensor
from mpcompat.graph.containers import POPS
from mpcompat.graph.frames import NEXT_ITERATIONS
from mpcompat.graph.sizes import Sizes, size_in_bytes
from mpcompat.graph.variables import ALIASES, takes_reference

# Ops that return their first input's memory; the second set, only when they change no size.
VIEWS = ALIASES | {"ReadVariableOp", "StackPushV2"}
_VIEWS_IF_WHOLE = {"Sum", "Mean", "Tile", "Slice", "StridedSlice", "BroadcastTo"}


class Buffers:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._roots: Dict[str, Tuple[str, bool]] = {}
        self._bytes: Dict[str, int] = {}

    def bytes(self, tensor: str) -> int:
        if tensor not in self._bytes:
            self._bytes[tensor] = size_in_bytes(self.sizes.value(tensor))
        return self._bytes[tensor]

    def root(self, tensor: str) -> Tuple[str, bool]:
        """The tensor that allocated this one's memory, and whether a stack lies between them."""
        path: Dict[str, None] = {}
        while tensor not in self._roots:
            source = self._shares(tensor)
            if source is None or tensor in path:
                self._roots[tensor] = (tensor, False)
            else:
                path[tensor], tensor = None, source
        root, stacked = self._roots[tensor]
        for alias in reversed(list(path)):
            stacked |= self.sizes.view.producer(alias).op in POPS
            self._roots[alias] = (root, stacked)
        return root, stacked

    def _shares(self, tensor: str) -> Optional[str]:
        """The tensor whose memory `tensor` uses, if it has none of its own."""
        view = self.sizes.view
        node, port = view.producer(tensor), split_tensor(tensor)[1]
        if tensor in self.sizes.fed or not node.inputs:
            return None
        if POPS.get(node.op) == port:
            return self.sizes.arrays.pushed(node)
        if node.op == "IdentityN":
            return node.inputs[port]
        if node.op == "Merge":  # a loop variable lives in what the body makes
            later = (t for t in node.inputs if view.producer(t).op in NEXT_ITERATIONS)
            return next(later, node.inputs[0])
        source = node.inputs[node.op == "StackPushV2"]
        if node.op == "Transpose":  # tf.tensordot adds one that may move nothing
            axes = self.sizes.value(node.inputs[1]).content
            return source if axes and list(axes) == sorted(axes) else None
        whole = node.op in _VIEWS_IF_WHOLE and self.bytes(tensor) == self.bytes(source)
        return source if whole or node.op in VIEWS or takes_reference(node, source) else None
