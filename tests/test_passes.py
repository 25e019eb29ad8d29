"""The work that the passes save, counted in kernel calls. The catalogue checks their results."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mpcompat
from tests.catalogue import MODELS, STEPS, Built, dense, rows
from tests.support import TF1, control_flow, dtype_of, executed, tracing, weight

FORMS = [(1, False), (1, True), (2, True)]


def calls(fetch, feed, dtype="bfloat16"):
    with mpcompat.Session(dtype=dtype) as sess:
        sess.run(tf.global_variables_initializer())
        metadata = tf.RunMetadata()
        sess.run(fetch, feed, tracing(), metadata)
    shapes = {
        call.node_name: tuple(dim.size for dim in call.output[0].tensor_description.shape.dim)
        for device in metadata.step_stats.dev_stats
        for call in device.node_stats
        if call.output
    }
    return collections.Counter(
        ("MatMul" if "MatMul" in n.op else n.op, shapes[n.name], dtype_of(n))
        for n in executed(metadata)
        if {"T", "DstT"} & set(n.attr)
    )


@pytest.mark.parametrize("version, resource", FORMS)
def test_lstm_does_weight_sized_work_once(version, resource, dtype):
    with control_flow(version):
        built = Built(MODELS["stacked_lstm"], resource)
    counts = calls(built.train, built.feed, dtype)
    assert counts["MatMul", (16, 32), dtype] == 2  # one weight gradient for each layer
    assert counts["MatMul", (4 * STEPS, 32), dtype] == 1  # the first layer's inputs
    assert 2 <= counts["Cast", (16, 32), dtype] <= 3
    assert not any(
        op.startswith("Add") and shape == (16, 32) and count >= STEPS
        for (op, shape, _), count in counts.items()
    )


@pytest.mark.parametrize("version, resource", [(1, False), (2, True)])
def test_weight_gradient_under_a_cond_leaves_the_loop(version, resource, dtype):
    if version == 2 and TF1:
        pytest.skip("1.x loses the gradient's static shape in a v2 cond")
    with control_flow(version):
        built = Built(MODELS["cond_in_loop"], resource)
    counts = calls(built.train, built.feed, dtype)
    assert counts["MatMul", (16, 8), dtype] == 1 and counts["Cast", (16, 8), dtype] == 1


def test_transpose_of_a_weight_leaves_the_loop(dtype):
    built = Built(MODELS["attention_decoder"])
    counts = calls(built.output, built.feed, dtype)
    assert {n for (op, shape, _), n in counts.items() if "Transp" in op and shape == (16, 8)} == {1}


def test_backward_pass_keeps_the_16_bit_copy():
    built = Built(MODELS["stacked_lstm"])
    counts = calls(built.train, built.feed)
    assert counts["StackPushV2", (4, 16), "bfloat16"] == 2 * STEPS
    assert not counts["StackPushV2", (4, 16), "float32"]


def test_a_streaming_sum_collects_nothing(graph):
    x = tf.placeholder(tf.float32, [4, 8])
    total = tf.while_loop(
        lambda i, _: i < 6,
        lambda i, s: (i + 1, s + tf.matmul(x * tf.to_float(i), x, True)),
        [0, tf.zeros([8, 8])],
    )[1]
    assert calls(total, {x: np.ones((4, 8))})["MatMul", (8, 8), "bfloat16"] == 6


@pytest.mark.skipif(TF1, reason="1.x has no bfloat16 Relu")
def test_values_stay_in_16_bits_between_products_only():
    built = Built(lambda x: dense(tf.nn.relu(dense(rows(x), "a", 16)), "b", 4))
    counts = calls(built.output, built.feed)
    assert not any(
        shape == (20, 16) and (op == "Cast" or dtype == "float32") for op, shape, dtype in counts
    )
    assert counts["BiasAdd", (20, 4), "float32"] == 1


def test_a_large_bias_that_reaches_the_output_is_not_rounded():
    x = tf.placeholder(tf.float32, [None, 8])
    shifted = tf.nn.bias_add(tf.matmul(x, weight("a", 8, 8)), [3001.0] * 8)
    both = [shifted * 1.0, tf.matmul(shifted, weight("b", 8, 8))]
    with mpcompat.Session(dtype="bfloat16") as sess:
        sess.run(tf.global_variables_initializer())
        assert (sess.run(both, {x: np.zeros((2, 8))})[0] == 3001).all()
        assert {decision.dtype for decision in sess.decisions} == {"bfloat16"}
