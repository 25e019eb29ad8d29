"""Seeded random loop models, and whether each really crashes under TensorFlow's rewrite.

python -m tests.check.loop_models FIRST_SEED END_SEED    # prints the seeds that crash
"""

import json
import os
import random
import sys

import numpy as np
import tensorflow.compat.v1 as tf

from tests.support import stock_switch

WIDTH, STEPS = 8, 3


def dense(x):
    name = tf.get_default_graph().unique_name("w")
    return tf.matmul(x, tf.get_variable(name, [WIDTH, WIDTH]))


def _cell(rng):
    cells = tf.nn.rnn_cell
    return rng.choice([cells.BasicRNNCell, cells.GRUCell, cells.BasicLSTMCell])(WIDTH)


def _rnn(rng, x, states):
    cell = _cell(rng)
    initial = cell.zero_state(tf.shape(x)[0], tf.float32)
    states += tf.nest.flatten(initial)
    lengths = rng.choice([None, tf.fill([tf.shape(x)[0]], STEPS)])
    return tf.nn.dynamic_rnn(cell, x, lengths, initial)[0]


def _bidirectional(rng, x, states):
    halves = tf.nn.bidirectional_dynamic_rnn(_cell(rng), _cell(rng), x, dtype=tf.float32)[0]
    return halves[0] + halves[1]


def _body(rng):
    kernel = tf.get_variable("kernel", [WIDTH, WIDTH])
    act = rng.choice([tf.tanh, tf.nn.relu, tf.nn.softmax, tf.identity, tf.sin])
    return rng.choice([lambda h: act(tf.matmul(h, kernel))] * 3 + [lambda h: act(h) * 0.5])


def _map(rng, x, states):
    return tf.map_fn(_body(rng), x)


def _scan(rng, x, states):
    body = _body(rng)
    return tf.scan(lambda h, item: body(h) + item, x)


def _nested(rng, x, states):
    body = _body(rng)
    return tf.map_fn(
        lambda item: tf.while_loop(
            lambda i, h: i < 2, lambda i, h: (i + 1, body(h) + item), [0, item]
        )[1],
        x,
    )


def _scan_in_map(rng, x, states):
    body = _body(rng)
    return tf.map_fn(lambda item: tf.scan(lambda h, row: body(h) + row, item[:, None])[:, 0], x)


def _own_array(rng, x, states):
    body = _body(rng)

    def step(i, h, history):
        h = body(h)
        return i + 1, h, history.write(i, h)

    start = [0, x[:, 0], tf.TensorArray(tf.float32, STEPS)]
    return tf.transpose(tf.while_loop(lambda i, *_: i < STEPS, step, start)[2].stack(), [1, 0, 2])


def _flat(x):
    return tf.reshape(x, [-1, WIDTH])


LOOPS = [_rnn, _rnn, _bidirectional, _map, _scan, _nested, _scan_in_map, _own_array]
HEADS = [
    lambda h: dense(h[:, -1]),
    lambda h: dense(_flat(h)),
    lambda h: dense(tf.tanh(_flat(h))),
    lambda h: dense(tf.reduce_mean(h, 1)),
    lambda h: dense(tf.reduce_max(h, 1)),
    lambda h: dense(_flat(h) * tf.nn.softmax(dense(_flat(h)))),
    lambda h: _flat(h) * 2,
]


def build(seed):
    """The fetch sets of one Session in their order, as {name: (fetches, feed)}."""
    rng = random.Random(seed)
    x = tf.placeholder(tf.float32, [None, STEPS, WIDTH])
    states, h = [], x
    with tf.variable_scope("model", use_resource=rng.random() < 0.3):
        if rng.random() < 0.4:
            h = tf.reshape(dense(_flat(h)), [-1, STEPS, WIDTH])
        for layer in range(rng.choice([1, 1, 1, 2])):
            with tf.variable_scope("layer%d" % layer):
                h = rng.choice(LOOPS)(rng, h, states)
        out = rng.choice(HEADS)(h) + tf.get_variable("bias", [WIDTH])
    loss = tf.reduce_mean(tf.square(out))
    if rng.random() < 0.3:
        loss += tf.square(tf.reduce_mean(h))
    optimizer = tf.train.GradientDescentOptimizer(0.01)
    if rng.random() < 0.3:
        optimizer = stock_switch().enable_mixed_precision_graph_rewrite(optimizer)
        stock_switch().disable_mixed_precision_graph_rewrite()
    variables = tf.trainable_variables()
    feed = {x: np.ones([2, STEPS, WIDTH])}
    runs = {
        "train": ([optimizer.minimize(loss), loss], feed),
        "eval": (rng.choice([[out], [loss], [out, loss]]), feed),
    }
    extra = rng.choice(["", "", "", "features", "tune", "state"])
    if extra == "features":
        runs[extra] = ([h], feed)
    elif extra == "tune":
        runs[extra] = ([optimizer.minimize(loss, var_list=variables[-2:])], feed)
    elif extra == "state" and states:
        runs[extra] = ([out], {**feed, states[-1]: np.zeros([2, WIDTH])})
    return {name: runs[name] for name in rng.sample(sorted(runs), len(runs))}


def _run(seed):
    runs, config = build(seed), tf.ConfigProto()
    config.graph_options.rewrite_options.auto_mixed_precision = 1
    with tf.Session(config=config) as sess:
        sess.run(tf.global_variables_initializer())
        for fetches, feed in runs.values():
            sess.run(fetches, feed)


def crashes(seed):
    """In a process of its own, since some conflicts abort it."""
    child = os.fork()
    if not child:
        try:
            _run(seed)
        except (tf.errors.InvalidArgumentError, tf.errors.InternalError) as error:
            print(seed, error.message, file=sys.stderr, flush=True)
            os._exit(3)
        os._exit(0)
    return os.waitpid(child, 0)[1] != 0


if __name__ == "__main__":
    from tests.virtual_gpu import install

    install()
    print(json.dumps([seed for seed in range(*map(int, sys.argv[1:])) if crashes(seed)]))
