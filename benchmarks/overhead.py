"""What mpcompat.Session costs beside tf.Session: on each run, and before the first step.

python -m benchmarks.overhead [--nodes 2000 20000 200000]
"""

import argparse
import functools
from typing import Any, Callable, Dict, Tuple

import numpy as np

import mpcompat
from benchmarks.common import hardware, interleaved, print_header, print_row, tf

DTYPES = ("auto", "bfloat16", "float16")
BATCH = np.ones((8, 16), np.float32)


def openers(graph: Any) -> Dict[str, Callable[[], Any]]:
    mixed = {d: functools.partial(mpcompat.Session, graph=graph, dtype=d) for d in DTYPES}
    return {"plain": functools.partial(tf.Session, graph=graph), **mixed}


def layers(count: int, normalized: bool) -> Tuple[Any, Any, Any, Any]:
    """A stack of dense layers under Adam: input, output, training step and initializer."""
    h = x = tf.placeholder(tf.float32, [None, 16])
    for _ in range(count):
        w = tf.Variable(tf.random_normal([16, 16], stddev=0.2))
        h = tf.tanh(tf.matmul(h, w) + tf.Variable(tf.zeros([16])))
        if normalized:
            mean, variance = tf.nn.moments(h, [1], keep_dims=True)
            h = (h - mean) * tf.rsqrt(variance + 1e-3)
    step = tf.train.AdamOptimizer().minimize(tf.reduce_mean(h * h))
    return x, h, step, tf.global_variables_initializer()


def per_run() -> None:
    print_header("One tiny layer", "tf.Session, µs", *DTYPES)
    with tf.Graph().as_default() as graph:
        x, output, step, initialize = layers(1, normalized=False)
    sessions = {name: open_session() for name, open_session in openers(graph).items()}
    for title, fetch in [("forward", output), ("training step", step)]:
        for sess in sessions.values():
            sess.run(initialize)
        times = interleaved(
            {name: functools.partial(s.run, fetch, {x: BATCH}) for name, s in sessions.items()},
            3000,
        )
        print_row(
            [title, round(times["plain"] * 1e6)] + [times[d] / times["plain"] for d in DTYPES]
        )


def first_step(nodes: int, normalized: bool) -> None:
    with tf.Graph().as_default() as probe:
        layers(10, normalized)
    with tf.Graph().as_default() as graph:
        x, _, step, initialize = layers(10 * nodes // len(probe.get_operations()), normalized)

    def start(open_session: Callable[[], Any]) -> None:
        with open_session() as sess:
            sess.run(initialize)
            sess.run(step, {x: BATCH})

    times = interleaved(
        {name: functools.partial(start, opener) for name, opener in openers(graph).items()},
        3 if nodes < 10000 else 1,
    )
    operations = graph.get_operations()
    print_row(
        [
            "%d nodes, %d products"
            % (len(operations), sum(op.type == "MatMul" for op in operations)),
            times["plain"],
        ]
        + [times[d] / times["plain"] for d in DTYPES]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[2000, 20000])
    args = parser.parse_args()
    print(hardware() + ". The dtype columns are times relative to tf.Session.")
    per_run()
    print_header("To the first training step", "tf.Session, s", *DTYPES)
    for normalized in (True, False):
        for nodes in args.nodes:
            first_step(nodes, normalized)


if __name__ == "__main__":
    main()
