"""The while loops of a graph in Switch/Merge form."""

from typing import Dict, List, NamedTuple, Optional, Tuple

from mpcompat.graph.view import GraphView, Node, node_of, output

ENTERS = ("Enter", "RefEnter")
EXITS = ("Exit", "RefExit")
NEXT_ITERATIONS = ("NextIteration", "RefNextIteration")


class Loop(NamedTuple):
    name: str
    parallel_iterations: int


# The loops around a node, outermost first. Empty outside all loops.
Frame = Tuple[Loop, ...]


class Frames:
    """Finds, on demand, the frame in which each node's outputs live."""

    def __init__(self, view: GraphView) -> None:
        self._view = view
        self._known: Dict[str, Frame] = {}

    def of(self, tensor: str) -> Frame:
        path: List[Node] = []
        name: Optional[str] = node_of(tensor)
        while name is not None and name not in self._known:
            path.append(self._view.nodes[name])
            name = self._predecessor(path[-1])
        frame = () if name is None else self._known[name]
        for node in reversed(path):
            if node.op in ENTERS:
                width = node.get("parallel_iterations").i or 10
                frame += (Loop(node.attr["frame_name"].s.decode(), width),)
            elif node.op in EXITS:
                frame = frame[:-1]
            self._known[node.name] = frame
        return frame

    def _predecessor(self, node: Node) -> Optional[str]:
        forward = (s for s in node.sources() if self._view.nodes[s].op not in NEXT_ITERATIONS)
        return next(forward, None)


class LoopVariable(NamedTuple):
    """Enter -> Merge -> Switch, then the body and NextIteration, or Exit."""

    enter: Node
    merge: Node
    switch: Node
    next_iteration: Node
    exit: Node

    @property
    def in_body(self) -> str:
        return output(self.switch.name, 1)


def loop_variable(view: GraphView, exit_node: Node) -> Optional[LoopVariable]:
    """The loop variable that ends in an Exit, if it has the usual form."""
    switch = view.producer(exit_node.inputs[0])
    if switch.op != "Switch":
        return None
    merge = view.producer(switch.inputs[0])
    ends = {view.producer(tensor).op: view.producer(tensor) for tensor in merge.inputs}
    if merge.op != "Merge" or sorted(ends) != ["Enter", "NextIteration"]:
        return None
    return LoopVariable(ends["Enter"], merge, switch, ends["NextIteration"], exit_node)
