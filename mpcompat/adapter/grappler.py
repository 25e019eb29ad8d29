"""TensorFlow's own Grappler pipeline, run against a V100 that need not exist."""

from typing import Any, Iterable, Optional

from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.grappler import cluster, tf_optimizer

from mpcompat.adapter import VERSION, tf
from mpcompat.adapter.registry import has_kernel

GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


def _v100() -> Any:
    cpu = device_properties_pb2.NamedDevice(name=CPU)
    cpu.properties.type = "CPU"
    gpu = device_properties_pb2.NamedDevice(name=GPU)
    gpu.properties.type = "GPU"
    gpu.properties.environment.update(architecture="7", cuda="10000", cudnn="7600")
    gpu.properties.memory_size = 16 << 30
    return cluster.Cluster(devices=[cpu, gpu])


def why_unobservable() -> Optional[str]:
    """Why the installed TensorFlow cannot show the rewrite of 1.14 to 2.0, if it cannot."""
    if VERSION > (2, 0):
        return "TensorFlow %s has a later rewrite" % tf.__version__
    if not has_kernel("MatMul", "GPU", "float16"):
        return "this build of TensorFlow %s has no GPU kernels" % tf.__version__
    return None


def optimize_placed(graph_def: Any, preserve: Iterable[str], dtypes_only: bool = False) -> Any:
    """Runs the default passes and `auto_mixed_precision` on nodes placed on `GPU` or `CPU`.

    `dtypes_only` leaves out the work that changes no float's dtype.
    """
    meta = tf.MetaGraphDef(graph_def=graph_def)
    meta.collection_def["train_op"].node_list.value.extend(preserve)
    config = tf.ConfigProto()
    options = config.graph_options.rewrite_options
    options.auto_mixed_precision = options.ON
    if dtypes_only:
        options.meta_optimizer_iterations = options.ONE  # a second round only folds casts away
        options.shape_optimization = options.OFF
    # Both run after the dtypes are chosen, and CPU kernels cannot execute what they make.
    options.layout_optimizer = options.OFF
    options.memory_optimization = options.NO_MEM_OPT
    machine = _v100()
    try:
        return tf_optimizer.OptimizeGraph(config, meta, cluster=machine, verbose=False)
    finally:
        machine.Shutdown()


def stock_rewrite(graph_def: Any, preserve: Iterable[str]) -> Any:
    """What a V100 would run for the `preserve`d nodes, with all that has a GPU kernel on it."""
    placed = tf.GraphDef()
    placed.CopyFrom(graph_def)
    for node in placed.node:
        node.device = GPU if has_kernel(node.op, "GPU") else CPU
    return optimize_placed(placed, preserve)
