"""Makes TensorFlow 1.14 and 1.15 rewrite graphs as on a V100, and run the result on the CPU.

The Session is the real one, so its kernel cache behaves as it does on a GPU. Needs g++ and the
tensorflow-gpu wheel. It changes the process for good, so use it in a subprocess.
"""

import ctypes
import subprocess
import tempfile
import threading
from pathlib import Path

import tensorflow.compat.v1 as tf

from mpcompat.adapter import sessions, switch
from mpcompat.adapter.grappler import CPU, stock_rewrite

_alive = threading.local()


@ctypes.CFUNCTYPE(
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_size_t),
)
def _rewrite(graph, size, preserve, out_size):
    graph_def = tf.GraphDef.FromString(ctypes.string_at(graph, size))
    plan = stock_rewrite(graph_def, preserve.decode().split())
    for node in plan.node:
        node.device = CPU
    data = plan.SerializeToString()
    _alive.buffer = ctypes.create_string_buffer(data, len(data))
    out_size[0] = len(data)
    return ctypes.addressof(_alive.buffer)


def install():
    """Routes every later Session that asks for TensorFlow's rewrite through the virtual V100."""
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "hook.so"))
        subprocess.check_call(
            [
                "g++",
                "-std=c++11",
                "-shared",
                "-fPIC",
                "-w",
                "-DNDEBUG",
                "-o",
                library,
                str(Path(__file__).with_name("hook.cc")),
            ]
            + tf.sysconfig.get_compile_flags()
            + tf.sysconfig.get_link_flags()
        )
        ctypes.CDLL(library).set_callback(_rewrite)
    stock_init = sessions.BaseSession.__init__

    def init(self, target="", graph=None, config=None):
        config = tf.ConfigProto.FromString(config.SerializeToString() if config else b"")
        asked = sessions.asks_for_mixed_precision(config)
        if switch.is_on() if asked is None else asked:
            options = config.graph_options.rewrite_options
            options.optimizers[:] = ["PythonHook"]
            options.meta_optimizer_iterations = options.ONE
            options.fail_on_optimizer_errors = True
        stock_init(self, target, graph, config)

    sessions.BaseSession.__init__ = init
