"""The protos of model files, and the ops that only `tf.contrib` registers."""
import importlib

from tensorflow.core.protobuf import saved_model_pb2

from mpcompat.adapter import VERSION
from mpcompat.adapter.registry import op_def

SavedModel = saved_model_pb2.SavedModel


def register_contrib_ops() -> None:
    """Takes seconds, so call it only for a graph that has an unknown op."""
    if VERSION < (2, 0):
        importlib.import_module("tensorflow.contrib")
        op_def.cache_clear()
