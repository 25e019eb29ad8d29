"""Estimates, not measurements: step times on a V100, and on a CPU with bfloat16 instructions.

    python -m benchmarks.estimate [--models lstm] [--sizes 1024x64]

Each plan really runs on this CPU, which yields every kernel call with its shapes. A call is then
priced at the largest of its flops, its memory traffic and one launch on the other device.
"""

import argparse
import functools
from typing import Any, Callable, Dict

from benchmarks import traces
from benchmarks.common import print_header, print_row, tf
from benchmarks.models import Model, add_model_flags, each_model
from benchmarks.sessions import rewritten_for, stock_bfloat16, stock_v100_plan
from mpcompat.graph.view import node_of
from mpcompat.policy.cost import ROOFLINES, Roofline
from mpcompat.policy.target import Machine, choose_target

# These pass a buffer on, or work on shapes in host memory.
_FREE = {
    "Identity",
    "IdentityN",
    "Switch",
    "Merge",
    "Enter",
    "Exit",
    "NextIteration",
    "Const",
    "_Arg",
    "Reshape",
    "ExpandDims",
    "Squeeze",
    "Bitcast",
    "Shape",
    "ShapeN",
    "Size",
    "VariableV2",
    "VarHandleOp",
    "ReadVariableOp",
    "StackV2",
    "StackPushV2",
    "StackPopV2",
    "TensorArrayV3",
    "TensorArrayGradV3",
    "TensorArrayReadV3",
    "TensorArrayWriteV3",
    "TensorListPushBack",
    "TensorListPopBack",
    "TensorListGetItem",
    "TensorListSetItem",
    "OptionalFromValue",
    "OptionalGetValue",
    "StopGradient",
}
_READ_ONLY_THEIR_RESULT = {"GatherV2", "Slice", "StridedSlice"}


def price(kernel: traces.Kernel, device: Roofline) -> float:
    op, outputs = kernel.node.op, kernel.outputs
    on_host = not tf.as_dtype(outputs[0].dtype).is_floating and op not in ("BitwiseAnd", "NotEqual")
    sums_nothing = op == "Sum" and kernel.inputs[0].size == outputs[0].size
    if op in _FREE or on_host or sums_nothing:
        return 0
    inputs = outputs if op in _READ_ONLY_THEIR_RESULT else kernel.inputs
    return max(
        kernel.flops / (device.half_flops if kernel.is_half else device.float32_flops),
        sum(tensor.bytes for tensor in inputs + outputs) / device.bytes_per_second,
        device.seconds_per_op,
    )


def step_seconds(sess: Any, model: Model, initialize: str, fetch: Any, device: Roofline) -> float:
    with sess:
        sess.run(initialize)
        feed = {tensor.name: value for tensor, value in model.feed.items()}
        return sum(price(k, device) for k in traces.kernels(traces.record(sess, fetch, feed)))


def plans(device: str, graph: Any, preserve: Any) -> Dict[str, Callable[[], Any]]:
    machine = Machine(7.0) if device == "GPU" else Machine(None, True, True)
    half = "float16" if device == "GPU" else "bfloat16"
    config = tf.ConfigProto()
    if device == "GPU":  # the CPU's fusions of a product with its bias are not a V100's
        config.graph_options.rewrite_options.remapping = config.graph_options.rewrite_options.OFF
    return {
        "float32": functools.partial(tf.Session, graph=graph, config=config),
        "TensorFlow": functools.partial(stock_v100_plan, graph, preserve, config)
        if device == "GPU"
        else functools.partial(stock_bfloat16, graph),
        "mpcompat": functools.partial(rewritten_for, choose_target(half, machine), graph, config),
        "auto": functools.partial(rewritten_for, choose_target("auto", machine), graph, config),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser, ["1024x64"])
    parser.add_argument("--device", choices=ROOFLINES, default="GPU")
    args = parser.parse_args()
    print(
        "Estimates for %s. A training step here ends at the gradients." % (ROOFLINES[args.device],)
    )
    print_header(
        "Estimated speed-up over float32",
        "float32, ms",
        "TensorFlow",
        "mpcompat",
        "auto",
        "over TensorFlow",
    )
    for title, model in each_model(args):
        graph, initialize = model.loss.graph, tf.global_variables_initializer().name
        for step, fetch in [
            ("train", list(model.gradients.values())),
            ("evaluate", [model.loss.name]),
        ]:
            preserve = [
                node_of(name) for name in [initialize] + fetch + [t.name for t in model.feed]
            ]
            times = {
                name: step_seconds(open_session(), model, initialize, fetch, ROOFLINES[args.device])
                for name, open_session in plans(args.device, graph, preserve).items()
            }
            plain = times.pop("float32")
            print_row(
                [title + ", " + step, plain * 1e3]
                + [plain / time for time in times.values()]
                + [times["TensorFlow"] / times["mpcompat"]]
            )


if __name__ == "__main__":
    main()
