"""Switching to averaged weights: mpcompat's two ways beside the Saver's, and a soak test.

python -m benchmarks.ema [--millions 40] [--soak-steps 10000]
"""

import argparse
import functools
import os
import resource
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mpcompat
from benchmarks.common import hardware, interleaved, print_header, print_row, seconds, tf
from benchmarks.models import lstm


class Model(NamedTuple):
    loss: Any
    train: Any
    ema: Any


def with_averages(loss: Any, training: bool) -> Model:
    if not training:
        return Model(loss, None, None)
    ema = tf.train.ExponentialMovingAverage(0.99)
    with tf.control_dependencies([tf.train.AdamOptimizer().minimize(loss)]):
        return Model(loss, ema.apply(tf.trainable_variables()), ema)


def layers(count: int, training: bool) -> Model:
    h = tf.random_normal([8, 1000])
    for index in range(count):
        h = tf.tanh(tf.matmul(h, tf.get_variable("w%d" % index, [1000, 1000])))
    return with_averages(tf.reduce_mean(h * h), training)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def peak_megabytes() -> float:
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x)
    return int(line.split()[1]) * 1024 / 1e6


def switching(millions: int, folder: str) -> None:
    pair = mpcompat.TrainEval(functools.partial(layers, millions), train_dtype="bfloat16")
    sess, model = pair.train

    def enter(block: Any) -> None:
        with block():
            pass

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_megabytes()
    for _ in range(3):
        enter(pair.evaluation)
    extra = peak_megabytes() - before

    with sess.graph.as_default():
        weights = tf.train.Saver(tf.trainable_variables())
        by_average = {model.ema.average_name(v): v for v in tf.trainable_variables()}
        averages = tf.train.Saver(by_average)
        only_averages = tf.train.Saver([model.ema.average(v) for v in by_average.values()])
    with pair.eval.graph.as_default():
        receiver = tf.train.Saver(dict(zip(by_average, tf.trainable_variables())))
    whole, part = pair.save(os.path.join(folder, "whole")), os.path.join(folder, "part")
    ema_weights = functools.partial(enter, functools.partial(mpcompat.ema_weights, sess, model.ema))
    first = seconds(ema_weights)
    times = interleaved(
        {
            "two restores": lambda: (averages.restore(sess, whole), weights.restore(sess, whole)),
            "ema_weights": ema_weights,
            "save and restore": lambda: receiver.restore(pair.eval.session, pair.save(whole)),
            "save and restore, averages only": lambda: receiver.restore(
                pair.eval.session, only_averages.save(sess, part, write_meta_graph=False)
            ),
            "hand-over": functools.partial(enter, pair.evaluation),
        },
        5,
    )
    times["ema_weights, first entry"] = first
    print_header("%dM parameters" % millions, "ms", "beside", "ms", "times faster")
    for ours, theirs in [
        ("ema_weights", "two restores"),
        ("ema_weights, first entry", "two restores"),
        ("hand-over", "save and restore"),
        ("hand-over", "save and restore, averages only"),
    ]:
        print_row(
            [ours, times[ours] * 1e3, theirs, times[theirs] * 1e3, times[theirs] / times[ours]]
        )
    print(
        "\nThe eval side and its hand-over add %.2f models to peak memory." % (extra / 4 / millions)
    )


def soak(steps: int) -> None:
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [None, 4, 16])
        model = with_averages(tf.reduce_mean(lstm(x, 16) ** 2), True)
        sess = mpcompat.Session(dtype="float16")
        sess.run(tf.global_variables_initializer())

    def step(_: int) -> None:
        feed = {x: np.random.randn(4, 4, 16)}
        sess.run(model.train, feed)
        with mpcompat.ema_weights(sess, model.ema):
            sess.run(model.loss, feed)

    print_header("Steps of training and evaluation, from four threads", "resident MB")
    with ThreadPoolExecutor(4) as pool:
        for fifth in range(1, 6):
            list(pool.map(step, range(steps // 5)))
            print_row([fifth * steps // 5, resident_megabytes()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=40)
    parser.add_argument("--soak-steps", type=int, default=10000)
    args = parser.parse_args()
    print(hardware() + ".")
    soak(args.soak_steps)
    with tempfile.TemporaryDirectory() as folder:
        switching(args.millions, folder)


if __name__ == "__main__":
    main()
