"""Which variable averages which, in a tf.Graph."""

from typing import Any, Dict

from mpcompat.adapter import tf
from mpcompat.adapter.graphs import components
from mpcompat.errors import UsageError
from mpcompat.graph.averages import find_averages
from mpcompat.graph.view import GraphView, node_of

NO_AVERAGES = (
    "No variable in this graph has a moving average. Build one with "
    "tf.train.ExponentialMovingAverage(decay).apply(variables), in the graph that is evaluated."
)


def variable_node(variable: Any) -> str:
    return node_of(variable.name)


def averages_in(graph: Any, ema: Any = None) -> Dict[str, str]:
    """The node of each averaged variable's average: those of `ema`, or all that the graph has."""
    if ema is None:
        return find_averages(GraphView.from_graph_def(graph.as_graph_def()))
    if not callable(getattr(ema, "average", None)):
        raise UsageError(
            "`ema` must be the tf.train.ExponentialMovingAverage itself, or None, not %r." % (ema,)
        )
    keys = tf.GraphKeys.MOVING_AVERAGE_VARIABLES, tf.GraphKeys.GLOBAL_VARIABLES
    pairs = ((v, ema.average(v)) for key in keys for v in graph.get_collection(key))
    return {
        variable_node(copy): variable_node(average_copy)
        for variable, average in pairs
        if average is not None
        for copy, average_copy in zip(components(variable), components(average))
    }
