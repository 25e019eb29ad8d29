"""TensorFlow's own Grappler pipeline, run against a V100 that need not exist."""
import functools
from typing import Any, Iterable

from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.grappler import cluster, tf_optimizer

from mpcompat.adapter import tf
from mpcompat.adapter.registry import has_kernel

GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


@functools.lru_cache(maxsize=None)
def _v100() -> Any:
    cpu = device_properties_pb2.NamedDevice(name=CPU)
    cpu.properties.type = "CPU"
    gpu = device_properties_pb2.NamedDevice(name=GPU)
    gpu.properties.type = "GPU"
    gpu.properties.environment.update(architecture="7", cuda="10000", cudnn="7600")
    gpu.properties.memory_size = 16 << 30
    return cluster.Cluster(devices=[cpu, gpu])


def optimize_placed(graph_def: Any, preserve: Iterable[str]) -> Any:
    """Runs the default passes and `auto_mixed_precision` on nodes placed on `GPU` or `CPU`."""
    meta = tf.MetaGraphDef(graph_def=graph_def)
    meta.collection_def["train_op"].node_list.value.extend(preserve)
    config = tf.ConfigProto()
    options = config.graph_options.rewrite_options
    options.auto_mixed_precision = options.ON
    # Both run after the dtypes are chosen, and CPU kernels cannot execute what they make.
    options.layout_optimizer = options.OFF
    options.memory_optimization = options.NO_MEM_OPT
    return tf_optimizer.OptimizeGraph(config, meta, cluster=_v100(), verbose=False)


def stock_rewrite(graph_def: Any, preserve: Iterable[str]) -> Any:
    """What a V100 would run for the `preserve`d nodes, with all that has a GPU kernel on it."""
    placed = tf.GraphDef()
    placed.CopyFrom(graph_def)
    for node in placed.node:
        node.device = GPU if has_kernel(node.op, "GPU") else CPU
    return optimize_placed(placed, preserve)
