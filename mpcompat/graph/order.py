"""The order in which an executor meets the nodes of a run, with each loop's body once."""

import collections
from typing import Any, Container, Dict, Iterable, List

from mpcompat.graph.frames import EXITS, NEXT_ITERATIONS, Frames
from mpcompat.graph.view import GraphView, Node, node_of


def execution_order(
    view: GraphView, frames: Frames, names: Iterable[str], fed: Container[str]
) -> List[Node]:
    """Breadth first, as an executor starts whatever is ready."""
    needed = view.ancestors(names, fed)
    waits: Dict[Any, List[Any]] = {}
    for node in (node for node in view.nodes.values() if node.name in needed):
        sources = [node_of(t) for t in node.inputs if t not in fed] + list(node.controls)
        waits[node.name] = [name for name in sources if view.nodes[name].op not in NEXT_ITERATIONS]
        # A frame stands for the end of its loop, which comes between the body and the exits.
        if node.op in NEXT_ITERATIONS:
            waits.setdefault(frames.of(node.name), []).append(node.name)
        elif node.op in EXITS:
            waits[node.name].append(frames.of(node.inputs[0]))
            waits.setdefault(frames.of(node.inputs[0]), [])

    followers = collections.defaultdict(list)
    for key, earlier in waits.items():
        for source in earlier:
            followers[source].append(key)
    missing = {key: len(earlier) for key, earlier in waits.items()}
    ready = [key for key, count in missing.items() if not count]
    for key in ready:
        for follower in followers[key]:
            missing[follower] -= 1
            if not missing[follower]:
                ready.append(follower)
    return [view.nodes[key] for key in ready if isinstance(key, str)]
