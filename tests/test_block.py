"""mpcompat.mixed_precision."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mpcompat
from mpcompat.adapter import sessions, switch
from tests.support import normal, products_in, stock_switch, traced, tracing, weight

X = normal(4, 8)


def precision(sess):
    with sess.graph.as_default():
        x = tf.placeholder(tf.float32)
        return traced(sess, tf.matmul(x, x, transpose_b=True), {x: X})[1][0]


def config(setting):
    proto = tf.ConfigProto()
    options = proto.graph_options.rewrite_options
    options.auto_mixed_precision = getattr(options, setting)
    return proto


def test_nesting_and_exceptions_restore_everything():
    before = switch.save(), sessions.BaseSession.__init__
    with pytest.raises(KeyError), mpcompat.mixed_precision(dtype="float16"):
        outer = tf.Session()
        assert tf.config.optimizer.get_experimental_options()["auto_mixed_precision"]
        with mpcompat.mixed_precision(False):
            assert not switch.is_on()
            stock_switch().enable_mixed_precision_graph_rewrite(tf.train.AdamOptimizer())
            plain = [tf.Session(), tf.Session(config=config("ON")), mpcompat.Session()]
            with mpcompat.mixed_precision():
                inherited = tf.Session()
        assert switch.is_on()
        raise KeyError
    assert (switch.save(), sessions.BaseSession.__init__) == before
    assert precision(outer) == precision(inherited) == "float16"
    assert {precision(sess) for sess in plain + [tf.Session()]} == {"float32"}


def test_tensorflows_switch_works_inside():
    optimizer, asking = tf.train.AdamOptimizer(), config("ON")
    with mpcompat.mixed_precision(dtype="float16"):
        assert stock_switch().enable_mixed_precision_graph_rewrite(optimizer) is optimizer
        assert precision(tf.Session(config=config("OFF"))) == "float32"
        stock_switch().disable_mixed_precision_graph_rewrite()
        assert precision(tf.Session()) == "float32"
        assert precision(tf.Session(config=asking)) == "float16"
    assert asking == config("ON")


def test_interactive_and_monitored_sessions(dtype):
    y = tf.matmul(X, weight("w", 8, 8))
    with mpcompat.mixed_precision(dtype=dtype):
        interactive = tf.InteractiveSession()
        tf.global_variables_initializer().run()
        assert traced(interactive, y)[1] == [dtype]
        interactive.close()
        with tf.train.MonitoredTrainingSession() as monitored:
            assert traced(monitored, y)[1] == [dtype]


def test_keras_trains_in_16_bits(dtype):
    metadata = tf.RunMetadata()
    with mpcompat.mixed_precision(dtype=dtype), tf.Session().as_default():
        model = tf.keras.Sequential([tf.keras.layers.Dense(8, input_shape=[8])])
        model.compile(
            tf.train.GradientDescentOptimizer(1.0), "mse", options=tracing(), run_metadata=metadata
        )
        losses = [model.train_on_batch(X, X) for _ in range(20)]
    assert set(products_in(metadata)) == {dtype} and losses[-1] < losses[0] / 4


def test_a_pattern_may_serve_any_graph_of_the_block():
    def run(name):
        with tf.Graph().as_default(), tf.Session() as sess:
            x = tf.placeholder(tf.float32)
            return traced(sess, tf.matmul(x, x, name=name), {x: np.eye(2)})[1]

    with mpcompat.mixed_precision(dtype="float16", keep_float32=["late"]):
        assert run("early") + run("late") == ["float16", "float32"]
    with pytest.raises(ValueError, match="'never' matches no node"):
        with mpcompat.mixed_precision(dtype="float16", keep_float32=["never"]):
            run("early")


def test_dtype_in_place_of_enabled_is_refused():
    with pytest.raises(TypeError, match="dtype='float16'"), mpcompat.mixed_precision("float16"):
        pass
