"""Writes part of a view as a GraphDef that stands on its own."""

from typing import Any, Container

from mpcompat.adapter import tf
from mpcompat.graph.view import GraphView


def subgraph(view: GraphView, names: Container[str], like: Any) -> Any:
    """The named nodes, with the versions and functions of the GraphDef `like`."""
    graph_def = tf.GraphDef(versions=like.versions, library=like.library)
    for node in view.nodes.values():
        if node.name in names:
            node.write(graph_def.node)
            peers = node.colocations()
            if peers:
                groups = graph_def.node[-1].attr["_class"].list.s
                groups[:] = [("loc:@" + peer).encode() for peer in peers if peer in names]
    return graph_def


def imported(graph_def: Any) -> Any:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph
