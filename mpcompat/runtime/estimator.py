"""`mpcompat.EmaHook`: averaged weights for an Estimator's evaluate and predict."""

import collections
from typing import Any, Dict, List

from mpcompat.adapter import tf
from mpcompat.adapter.graphs import VariableDef
from mpcompat.errors import UsageError
from mpcompat.graph.averages import find_averages
from mpcompat.graph.view import GraphView, node_of
from mpcompat.runtime.averages import NO_AVERAGES, variable_node


class EmaHook(tf.train.SessionRunHook):
    """Loads the moving averages over the weights that `evaluate` or `predict` has restored.

    The model_fn needs an ExponentialMovingAverage in its training mode only.

    Args:
      source: the Estimator, its model_dir, or the prefix given as `checkpoint_path`.
    """

    def __init__(self, source: Any) -> None:
        self._path = str(getattr(source, "model_dir", source))

    def begin(self) -> None:
        if tf.get_collection(tf.GraphKeys.TRAIN_OP):
            raise UsageError(
                "EmaHook would replace the weights that are being trained. Pass it to evaluate "
                "or predict only."
            )
        meta = tf.MetaGraphDef()
        with tf.gfile.GFile(self._checkpoints()[-1] + ".meta", "rb") as file:
            meta.ParseFromString(file.read())
        keys = average_keys(meta)
        wanted: Dict[str, List[Any]] = collections.defaultdict(list)
        for variable in tf.global_variables():
            if variable_node(variable) in keys:
                wanted[keys[variable_node(variable)]].append(variable)
        if not wanted:
            raise UsageError(NO_AVERAGES)
        # A list is a partitioned variable.
        self._saver = tf.train.Saver(
            {
                key: parts if parts[0].to_proto().HasField("save_slice_info_def") else parts[0]
                for key, parts in wanted.items()
            }
        )

    def after_create_session(self, session: Any, coord: Any) -> None:
        # Training may have written newer checkpoints; the step tells which one was restored.
        step_variable = tf.train.get_global_step(session.graph)
        step = session.run(step_variable)
        for prefix in reversed(self._checkpoints()):
            if tf.train.load_variable(prefix, variable_node(step_variable)) == step:
                self._saver.restore(session, prefix)
                return
        raise UsageError(
            "No checkpoint at %r is from step %d, which the Estimator restored. Give EmaHook the "
            "same prefix as `checkpoint_path`." % (self._path, step)
        )

    def _checkpoints(self) -> List[str]:
        if tf.train.checkpoint_exists(self._path) and not tf.gfile.IsDirectory(self._path):
            return [self._path]
        state = tf.train.get_checkpoint_state(self._path)
        if state is None:
            raise UsageError(
                "There is no checkpoint at %r. Train the Estimator first." % self._path
            )
        return list(state.all_model_checkpoint_paths)


def average_keys(meta_graph: Any) -> Dict[str, str]:
    """The checkpoint key of each averaged variable's average, by the variable's node."""
    stored = meta_graph.collection_def[tf.GraphKeys.GLOBAL_VARIABLES].bytes_list.value
    whole_names = {
        node_of(variable.variable_name): variable.save_slice_info_def.full_name
        for variable in map(VariableDef.FromString, stored)
    }
    averages = find_averages(GraphView.from_graph_def(meta_graph.graph_def))
    return {name: whole_names.get(average) or average for name, average in averages.items()}
