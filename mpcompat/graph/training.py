"""The part that each node plays in training: forward pass, gradient or update."""

import re
from typing import Dict, List, Set

from mpcompat.graph.variables import VARIABLES, writers
from mpcompat.graph.view import GraphView, Node, node_of, reach

# Only names tell a gradient from a forward node: both use the same ops.
_GRADIENT = re.compile(r"(?:^|/)(?:gradients(?:_\d+)?|gradient_tape)/|_grad(?:_\d+)?/")


def is_gradient(name: str) -> bool:
    return bool(_GRADIENT.search(name))


def data_ancestors(view: GraphView, names: List[str]) -> Set[str]:
    """The nodes whose values `names` use, themselves included."""
    return reach(names, lambda name: map(node_of, view.nodes[name].inputs))


class Training:
    def __init__(self, view: GraphView) -> None:
        self.gradients = [name for name in view.nodes if is_gradient(name)]
        self.backward = view.descendants(self.gradients)
        self.variables = [node for node in view.nodes.values() if node.op in VARIABLES]
        self.writers: Dict[str, List[Node]] = {
            variable.name: writers(view, variable) for variable in self.variables
        }
        # For each variable that training changes, the nodes that do so.
        self.updates: Dict[str, List[Node]] = {}
        for name, nodes in self.writers.items():
            after = [node for node in nodes if node.name in self.backward]
            if after:
                self.updates[name] = after
