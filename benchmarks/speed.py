"""float32, TensorFlow's own bfloat16 rewrite and mpcompat, side by side in one process.

python -m benchmarks.speed [--models lstm gru] [--sizes 512x32 640x24] [--chart speed.png]
"""

import argparse
import functools
from typing import Any, Callable, Dict, NamedTuple

import numpy as np

import mpcompat
from benchmarks import traces
from benchmarks.common import hardware, interleaved, print_header, print_row, seconds, tf
from benchmarks.models import Model, add_model_flags, each_model
from benchmarks.sessions import rewritten_for, stock_bfloat16
from mpcompat.adapter.hardware import cpu_has_bfloat16
from mpcompat.policy.target import Machine, Target


class Result(NamedTuple):
    train: float
    evaluate: float
    first_step: float
    peak_bytes: int
    flops: Dict[bool, float]  # of the products, by whether they are 16-bit
    evaluation_flops: float
    gradient_errors: Dict[str, float]


SESSIONS: Dict[str, Callable[[Any], Any]] = {
    "float32": lambda graph: tf.Session(graph=graph),
    "TensorFlow": stock_bfloat16,
    "mpcompat": lambda graph: mpcompat.Session(graph=graph, dtype="bfloat16"),
    # The passes that move work out of loops, with every product left in float32.
    "loop passes": functools.partial(rewritten_for, Target(Machine(), "float32", "")),
    "auto": lambda graph: mpcompat.Session(graph=graph),
}


def measure(model: Model, rounds: int) -> Dict[str, Result]:
    graph = model.loss.graph
    feed = {tensor.name: value for tensor, value in model.feed.items()}
    initialize = tf.global_variables_initializer().name
    sessions, first_step, found = {}, {}, {}
    for name, open_session in SESSIONS.items():
        sess = sessions[name] = open_session(graph)
        first_step[name] = seconds(functools.partial(sess.run, initialize))
        found[name] = sess.run(model.gradients, feed)  # seeded, so all start alike
        first_step[name] += seconds(functools.partial(sess.run, model.train.name, feed))
        sess.run(model.loss.name, feed)
    train, evaluate = (
        interleaved({n: functools.partial(s.run, fetch, feed) for n, s in sessions.items()}, rounds)
        for fetch in (model.train.name, model.loss.name)
    )

    results = {}
    # A gradient that is zero in theory, such as an attention key's bias, has no relative error.
    norms = {key: np.linalg.norm(value) for key, value in found["float32"].items()}
    floor = 1e-5 * max(norms.values())
    for name, sess in sessions.items():
        trace = traces.record(sess, model.train.name, feed)
        errors = {
            key: float(np.linalg.norm(found[name][key] - value) / norms[key])
            for key, value in found["float32"].items()
            if norms[key] > floor
        }
        results[name] = Result(
            train[name],
            evaluate[name],
            first_step[name],
            traces.peak_bytes(trace),
            traces.product_flops(trace),
            sum(traces.product_flops(traces.record(sess, model.loss.name, feed)).values()),
            errors,
        )
        sess.close()
    return results


def product_peak() -> float:
    """The bfloat16 flops per second of one large product on this CPU."""
    with tf.Graph().as_default(), tf.Session() as sess:
        a = tf.Variable(tf.cast(tf.random_normal([2048, 2048]), tf.bfloat16))
        sess.run(a.initializer)
        run = functools.partial(sess.run, tf.matmul(a, a)[0, 0])
        return 2 * 2048**3 / min(seconds(run) for _ in range(6))


def report(rows: Dict[str, Dict[str, Result]], peak: float) -> None:
    for field in ("train", "evaluate"):
        others = [name for name in SESSIONS if name != "float32"]
        print_header(field + ": speed-up over float32", "float32, ms", *others, "over TensorFlow")
        for title, results in rows.items():
            times = {name: getattr(result, field) for name, result in results.items()}
            print_row(
                [title, round(times["float32"] * 1e3)]
                + [times["float32"] / times[name] for name in others]
                + [times["TensorFlow"] / times["mpcompat"]]
            )
    print_header(
        "mpcompat / TensorFlow",
        "peak memory",
        "first step",
        "worst gradient error, %",
        "variables over the error limit",
        "16-bit flops, %",
        "of product peak, %",
        "the same in evaluation",
    )
    for title, results in rows.items():
        pair = ours, theirs = results["mpcompat"], results["TensorFlow"]
        flops = sum(results["float32"].flops.values())
        print_row(
            [
                title,
                ours.peak_bytes / theirs.peak_bytes,
                ours.first_step / theirs.first_step,
                " / ".join("%.1f" % (100 * max(r.gradient_errors.values())) for r in pair),
                sum(
                    error > max(0.03, 1.25 * theirs.gradient_errors[key])
                    for key, error in ours.gradient_errors.items()
                ),
                " / ".join("%.0f" % (100 * r.flops[True] / sum(r.flops.values())) for r in pair),
                " / ".join("%.0f" % (100 * flops / peak / r.train) for r in pair),
                " / ".join("%.0f" % (100 * r.evaluation_flops / peak / r.evaluate) for r in pair),
            ]
        )


def draw(rows: Dict[str, Dict[str, Result]], caption: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 + 0.45 * len(rows)), layout="constrained")
    for axes, field in zip(figure.subplots(1, 2, sharey=True), ("train", "evaluate")):
        for offset, name in zip((-0.27, 0, 0.27), ("TensorFlow", "mpcompat", "loop passes")):
            ratios = [getattr(r["float32"], field) / getattr(r[name], field) for r in rows.values()]
            label = "loop passes, float32" if name == "loop passes" else name + ", bfloat16"
            axes.barh(np.arange(len(rows)) + offset, ratios, 0.27, label=label)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=field, xlabel="speed-up over float32", ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), list(rows))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(caption, fontsize=10)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser, ["64x8", "512x32"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="PNG")
    args = parser.parse_args()
    caption = hardware()
    if not cpu_has_bfloat16():
        caption += ".\nThis CPU has no bfloat16 instructions: its 16-bit products are emulated"
    print(caption + ".")

    rows = {title: measure(model, args.rounds) for title, model in each_model(args)}
    report(rows, product_peak())
    if args.chart:
        draw(rows, caption, args.chart)


if __name__ == "__main__":
    main()
