"""What reading a saved graph needs: its protos, its ops' outputs, and `tf.contrib`'s ops."""
import importlib

from tensorflow.core.protobuf import saved_model_pb2

from mpcompat.adapter import VERSION
from mpcompat.adapter.native_graph import NativeGraph, c_api
from mpcompat.adapter.registry import op_def

SavedModel = saved_model_pb2.SavedModel


def register_contrib_ops() -> None:
    """Takes seconds, so call it only for a graph that has an unknown op."""
    if VERSION < (2, 0):
        importlib.import_module("tensorflow.contrib")
        op_def.cache_clear()


def count_outputs(graph: NativeGraph, node: str) -> int:
    return c_api.TF_OperationNumOutputs(graph.operation(node))
