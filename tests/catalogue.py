"""Small models that every promise is tested on. Each takes [batch, 5, 8] and returns a tensor."""

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import function

from tests.support import normal, weight

STEPS, WIDTH = 5, 8
MODELS = {}
LOOP_MODELS = {}
BATCH = normal(4, STEPS, WIDTH)


def model(build):
    MODELS[build.__name__] = build
    return build


def loop_model(build):
    LOOP_MODELS[build.__name__] = build
    return model(build)


def dense(x, name, width=WIDTH):
    product = tf.matmul(x, weight(name, x.shape.as_list()[-1], width))
    return tf.nn.bias_add(product, weight(name + "_bias", width) / 4)


def rows(x):
    return tf.reshape(x, [-1, x.shape.as_list()[-1]])


def lengths(x):
    return tf.range(tf.shape(x)[0]) % (STEPS - 1) + 1


def seeded():
    return tf.variable_scope("cell", initializer=tf.glorot_uniform_initializer(seed=1))


@model
def perceptron(x):
    return dense(tf.nn.relu(dense(tf.tanh(dense(rows(x), "a")), "b", 16)), "c")


@model
def masked_attention(x):
    def heads(name):
        return tf.transpose(tf.reshape(dense(rows(x), name), [-1, STEPS, 2, 4]), [0, 2, 1, 3])

    mask = tf.sequence_mask(lengths(x), STEPS, tf.float32)[:, None, None]
    scores = tf.matmul(heads("q"), heads("k"), transpose_b=True) + (1 - mask) * -1e30
    mixed = tf.transpose(tf.matmul(tf.nn.softmax(scores), heads("v")), [0, 2, 1, 3])
    return dense(tf.reshape(mixed, [-1, WIDTH]), "out")


@model
def einsum(x):
    return tf.einsum(
        "bthd,hdw->btw",
        tf.einsum("btw,whd->bthd", x, weight("a", WIDTH, 2, 3)),
        weight("b", 2, 3, WIDTH),
    )


@model
def convnet(x):
    image = tf.nn.conv2d(tf.reshape(x, [-1, STEPS, 4, 2]), weight("a", 3, 3, 2, 4), [1] * 4, "SAME")
    image = tf.nn.elu(tf.nn.bias_add(image, weight("bias", 4)))
    image = tf.nn.depthwise_conv2d(image, weight("b", 2, 2, 4, 2), [1] * 4, "VALID")
    return dense(tf.reduce_mean(image, [1, 2]), "c")


@model
def function_call(x):
    @function.Defun(tf.float32, tf.float32)
    def layer(h, w):
        return tf.tanh(tf.matmul(h, w))

    hidden = layer(dense(rows(x), "a"), tf.convert_to_tensor(weight("b", WIDTH, WIDTH)))
    return dense(tf.nn.swish(tf.reshape(hidden, [-1, WIDTH])), "c")


@model
def embedding(x):
    ids = tf.argmax(rows(x), 1)
    return dense(tf.nn.embedding_lookup(weight("table", 12, WIDTH), ids), "a")


@model
def unrolled_gru(x):
    with seeded():
        cell = tf.nn.rnn_cell.GRUCell(WIDTH)
        return tf.stack(tf.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=tf.float32)[0])


@loop_model
def branches(x):
    a, b = weight("a", WIDTH, WIDTH), weight("b", WIDTH, WIDTH)
    h = tf.cond(x[0, 0, 0] < 99, lambda: tf.matmul(rows(x), a), lambda: tf.matmul(-rows(x), b))
    return tf.cond(x[0, 0, 0] > 99, lambda: tf.matmul(h, a), lambda: tf.tanh(tf.matmul(h, b)))


@loop_model
def stacked_lstm(x):
    cell = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.BasicLSTMCell(WIDTH) for _ in range(2)])
    with seeded():
        return tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0]


@loop_model
def bidirectional_gru(x):
    cells = [tf.nn.rnn_cell.GRUCell(6) for _ in range(2)]
    with seeded():
        states, _ = tf.nn.bidirectional_dynamic_rnn(*cells, x, lengths(x), dtype=tf.float32)
    states = rows(tf.concat(states, 2))
    return states * tf.nn.softmax(dense(states, "gate", 12))


@loop_model
def attention_decoder(x):
    query, update = weight("query", WIDTH, WIDTH), weight("update", WIDTH, 2 * WIDTH)

    def step(i, h, outputs):
        attention = tf.nn.softmax(tf.matmul(x, tf.matmul(h, query)[:, :, None]), axis=1)
        joined = tf.concat([tf.reduce_sum(attention * x, 1), h], 1)
        h = tf.tanh(tf.matmul(joined, tf.transpose(update)))
        return i + 1, h, outputs.write(i, h)

    start = [0, x[:, 0], tf.TensorArray(tf.float32, 3)]
    return tf.while_loop(lambda i, *_: i < 3, step, start)[2].stack()


@loop_model
def attention_over_memories(x):
    """One memory for each example and one that they share, read with an indexed input."""
    w, shared = weight("w", 3 * WIDTH, WIDTH), weight("shared", 1, 6, WIDTH)
    own = x * weight("gain", WIDTH)

    def read(memory, h):
        scores = tf.matmul(h[:, None], memory, transpose_b=True)
        return tf.matmul(tf.nn.softmax(scores), memory)[:, 0]

    def step(i, h):
        joined = tf.concat([tf.concat([read(own, h), own[:, -1 - i]], 1), read(shared, h)], 1)
        return i + 1, tf.reshape(tf.tanh(tf.matmul(joined, w)), [-1, WIDTH])

    return tf.while_loop(lambda i, h: i < 4, step, [0, x[:, 0]], swap_memory=True)[1]


@loop_model
def scan_with_shared_weights(x):
    w = weight("w", WIDTH, WIDTH)
    return tf.scan(
        lambda h, item: tf.tanh(tf.matmul(h, w) + tf.matmul(item, w) + tf.reduce_mean(w)),
        tf.transpose(x, [1, 0, 2]),
        x[:, 0],
    )


@loop_model
def cond_in_loop(x):
    w, u = weight("w", 2 * WIDTH, WIDTH), weight("u", WIDTH, WIDTH)

    def step(state, item):
        i, h = state
        h = tf.cond(i < 3, lambda: tf.tanh(tf.matmul(tf.concat([item, h], 1), w)), lambda: h)
        return i + 1, tf.cond(i > 99, lambda: tf.matmul(h, u), lambda: h)

    return tf.scan(step, tf.transpose(x, [1, 0, 2]), (0, x[:, 0]))[1]


@loop_model
def nested_loops(x):
    w = weight("w", WIDTH, WIDTH)

    def refine(document):
        return tf.while_loop(
            lambda i, h: i < 2,
            lambda i, h: (i + 1, tf.tanh(tf.matmul(h, w)) + document),
            [0, document],
        )[1]

    return tf.map_fn(refine, x)


@loop_model
def loop_in_branches(x):
    w = weight("w", WIDTH, WIDTH)

    def repeat(h, times):
        return tf.while_loop(
            lambda i, h: i < times, lambda i, h: (i + 1, tf.tanh(tf.matmul(h, w))), [0, h]
        )[1]

    return tf.cond(x[0, 0, 0] < 99, lambda: repeat(rows(x), 2), lambda: repeat(rows(x), 3))


@loop_model
def zero_iterations_and_early_exit(x):
    w = weight("w", 2 * WIDTH, WIDTH)
    items = tf.TensorArray(tf.float32, STEPS).unstack(tf.transpose(x, [1, 0, 2]))

    def step(i, h):
        return i + 1, tf.tanh(tf.matmul(tf.concat([h, items.read(i)], 1), w))

    skipped = tf.while_loop(lambda i, h: x[0, 0, 0] > 99, step, [0, x[:, 0]])[1]
    return tf.while_loop(lambda i, h: i < 2, step, [0, skipped])[1]


class Built:
    """A model with its loss, gradients and training step."""

    def __init__(self, build, resource=False):
        self.x = tf.placeholder(tf.float32, [None, STEPS, WIDTH], name="x")
        with tf.variable_scope("model", use_resource=resource):
            self.output = tf.identity(build(self.x), name="output")
        target = tf.sin(tf.cast(tf.range(tf.size(self.output)), tf.float32))
        self.loss = tf.reduce_mean(tf.square(tf.reshape(self.output, [-1]) - target), name="loss")
        optimizer = tf.train.MomentumOptimizer(0.1, 0.5)
        pairs = optimizer.compute_gradients(self.loss)
        self.gradients = {v.op.name: tf.convert_to_tensor(g) for g, v in pairs}
        self.train = optimizer.apply_gradients(pairs, tf.train.get_or_create_global_step())
        self.feed = {self.x: np.array(BATCH)}
