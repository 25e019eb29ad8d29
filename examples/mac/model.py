"""The MAC network of "Compositional Attention Networks for Machine Reasoning", in plain TF1.

Nothing here knows about mixed precision.

The paper learns from answers alone. On two CPU cores that leaves the multi-step questions
unsolved for longer than a demo can wait, so by default training also tells each step which object
to look at (`Config.hint_weight`). Hints enter only the training loss, never the predictions.
"""

from typing import Callable, NamedTuple, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from examples.mac.questions import ANSWERS, MAX_HOPS, WORDS


class Config(NamedTuple):
    """Sizes and training settings. The defaults suit two CPU cores."""

    dim: int = 64
    embedding_dim: int = 32
    steps: int = 3
    grid: int = 4
    channels: int = 32
    batch_size: int = 64
    learning_rate: float = 3e-3
    half_life: int = 2500  # Steps in which the learning rate halves; 0 keeps it constant.
    hint_weight: float = 1.0
    clip_norm: float = 8.0
    ema_decay: float = 0.99
    seed: int = 0


AUTHORS_CONFIG = Config(
    dim=512,
    embedding_dim=300,
    steps=12,
    grid=14,
    channels=1024,
    batch_size=64,
    learning_rate=1e-4,
    half_life=0,
    hint_weight=0.0,
    ema_decay=0.999,
)


class Model(NamedTuple):
    """The tensors of one graph. The last three are None unless it was built for training."""

    features: tf.Tensor  # [batch, grid, grid, channels]
    words: tf.Tensor  # [batch, word]
    lengths: tf.Tensor  # [batch]
    answers: tf.Tensor  # [batch]
    hints: tf.Tensor  # [batch, MAX_HOPS + 1] cells or -1; unused if hint_weight is 0
    logits: tf.Tensor  # [batch, answer]
    predictions: tf.Tensor  # [batch]
    loss: tf.Tensor
    accuracy: tf.Tensor
    question_attention: tf.Tensor  # [batch, step, word]
    scene_attention: tf.Tensor  # [batch, step, grid, grid]
    global_step: Optional[tf.Variable]
    train_op: Optional[tf.Operation]
    ema: Optional[tf.train.ExponentialMovingAverage]


OptimizerWrapper = Callable[[tf.train.Optimizer], tf.train.Optimizer]


def build(
    config: Config, training: bool, wrap_optimizer: OptimizerWrapper = lambda adam: adam
) -> Model:
    """Builds the network in the default graph, with an optimizer and averages if `training`."""
    tf.set_random_seed(config.seed)
    grid = config.grid
    features = tf.placeholder(tf.float32, [None, grid, grid, config.channels], "features")
    words = tf.placeholder(tf.int32, [None, None], "words")
    lengths = tf.placeholder(tf.int32, [None], "lengths")
    answers = tf.placeholder(tf.int32, [None], "answers")
    hints = tf.placeholder(tf.int32, [None, MAX_HOPS + 1], "hints")

    with tf.variable_scope("encoder"):
        context, question = _encode_question(config, words, lengths)
    with tf.variable_scope("stem"):
        knowledge = _stem(config, features)
    with tf.variable_scope("cell", reuse=tf.AUTO_REUSE):
        memory, on_words, on_cells = _reason(config, context, question, lengths, knowledge)
    with tf.variable_scope("output"):
        asked = _dense(question, config.dim, "asked")
        joined = tf.concat([memory, asked, memory * asked], 1)
        hidden = _dense(joined, config.dim, "hidden", tf.nn.elu)
        scores = _dense(hidden, len(ANSWERS), "scores")

    logits = tf.identity(scores, "logits")
    predictions = tf.argmax(logits, 1, output_type=tf.int32, name="predictions")
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=answers, logits=logits)
    loss = tf.reduce_mean(losses, name="loss")
    accuracy = tf.reduce_mean(tf.cast(tf.equal(predictions, answers), tf.float32), name="accuracy")

    step = train_op = ema = None
    if training:
        objective = loss
        if config.hint_weight:
            objective += config.hint_weight * _hint_loss(config, on_cells, hints)
        step, train_op, ema = _optimize(config, objective, wrap_optimizer)
    return Model(
        features=features,
        words=words,
        lengths=lengths,
        answers=answers,
        hints=hints,
        logits=logits,
        predictions=predictions,
        loss=loss,
        accuracy=accuracy,
        question_attention=tf.identity(on_words, "question_attention"),
        scene_attention=tf.reshape(on_cells, [-1, config.steps, grid, grid], "scene_attention"),
        global_step=step,
        train_op=train_op,
        ema=ema,
    )


def _encode_question(
    config: Config, words: tf.Tensor, lengths: tf.Tensor
) -> Tuple[tf.Tensor, tf.Tensor]:
    """Returns each word in its context, and the question as one vector."""
    embeddings = tf.get_variable(
        "embeddings",
        [len(WORDS), config.embedding_dim],
        initializer=tf.random_uniform_initializer(-1.0, 1.0),
    )
    embedded = tf.nn.embedding_lookup(embeddings, words)
    outputs, states = tf.nn.bidirectional_dynamic_rnn(
        tf.nn.rnn_cell.LSTMCell(config.dim // 2),
        tf.nn.rnn_cell.LSTMCell(config.dim // 2),
        embedded,
        sequence_length=lengths,
        dtype=tf.float32,
    )
    # The shortcut lets attention tell the words apart before the LSTM has learned anything.
    context = tf.concat(outputs, 2) + _dense(embedded, config.dim, "shortcut")
    return context, tf.concat([state.h for state in states], 1)


def _stem(config: Config, features: tf.Tensor) -> tf.Tensor:
    """Returns the knowledge base: [batch, cell, dim]."""
    for name in ("conv1", "conv2"):
        features = tf.layers.conv2d(
            features,
            config.dim,
            kernel_size=3,
            padding="same",
            activation=tf.nn.elu,
            kernel_initializer=_center_only,
            name=name,
        )
    return tf.reshape(features, [-1, config.grid * config.grid, config.dim])


def _center_only(shape: Sequence[int], dtype: tf.DType, partition_info: object = None) -> tf.Tensor:
    """Initializes a 3x3 kernel as a 1x1 one, so that objects do not start out blurred together."""
    center = tf.random_normal([1, 1, *shape[2:]], stddev=(2 / shape[2]) ** 0.5, dtype=dtype)
    return tf.pad(center, [[1, 1], [1, 1], [0, 0], [0, 0]])


def _reason(
    config: Config,
    context: tf.Tensor,
    question: tf.Tensor,
    lengths: tf.Tensor,
    knowledge: tf.Tensor,
) -> Tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Runs the cell; returns its last memory and each step's attention on words and on cells."""
    padding = 1.0 - tf.sequence_mask(lengths, tf.shape(context)[1], tf.float32)
    keys = _dense(knowledge, config.dim, "keys")
    control = question
    memory = tf.zeros_like(question) + tf.get_variable("initial_memory", [config.dim])
    on_words, on_cells = [], []
    for step in range(config.steps):
        # This projection alone is not shared: it is how a step knows its place in the chain.
        aspect = _dense(question, config.dim, f"aspect{step}")
        control, word_attention = _control(config, control, aspect, context, padding)
        retrieved, cell_attention = _read(config, control, memory, knowledge, keys)
        memory = _write(config, memory, retrieved)
        on_words.append(word_attention)
        on_cells.append(cell_attention)
    return memory, tf.stack(on_words, 1), tf.stack(on_cells, 1)


def _control(
    config: Config, control: tf.Tensor, aspect: tf.Tensor, context: tf.Tensor, padding: tf.Tensor
) -> Tuple[tf.Tensor, tf.Tensor]:
    """Chooses the words that this step acts on."""
    with tf.variable_scope("control"):
        query = _dense(tf.concat([control, aspect], 1), config.dim, "query", tf.tanh)
        scores = _score(query[:, None] * context) / config.dim**0.5
        # -1e30 is the customary mask, and far outside the range of float16.
        return _attend(scores - 1e30 * padding, context)


def _read(
    config: Config, control: tf.Tensor, memory: tf.Tensor, knowledge: tf.Tensor, keys: tf.Tensor
) -> Tuple[tf.Tensor, tf.Tensor]:
    """Retrieves the cells that relate to the memory in the way that the control asks."""
    with tf.variable_scope("read"):
        related = _dense(memory, config.dim, "memory")[:, None] * keys
        combined = _dense(tf.concat([related, knowledge], 2), config.dim, "combine", tf.nn.elu)
        return _attend(_score(control[:, None] * combined) / config.dim**0.25, knowledge)


def _write(config: Config, memory: tf.Tensor, retrieved: tf.Tensor) -> tf.Tensor:
    """Merges what was retrieved into the memory."""
    with tf.variable_scope("write"):
        return _dense(tf.concat([retrieved, memory], 1), config.dim, "merge")


def _score(items: tf.Tensor) -> tf.Tensor:
    # No bias: softmax would cancel it, and Adam would then move it on rounding noise alone.
    weights = tf.get_variable("score", [items.shape[-1]], initializer=tf.ones_initializer())
    return tf.reduce_sum(items * weights, 2)


def _attend(scores: tf.Tensor, values: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
    attention = tf.nn.softmax(scores)
    return tf.reduce_sum(attention[:, :, None] * values, 1), attention


def _dense(
    inputs: tf.Tensor, units: int, name: str, activation: Optional[Callable] = None
) -> tf.Tensor:
    return tf.layers.dense(inputs, units, activation, name=name)


def _hint_loss(config: Config, on_cells: tf.Tensor, hints: tf.Tensor) -> tf.Tensor:
    """Returns the cross-entropy between the last steps' attention and the hinted cells."""
    steps = min(config.steps, MAX_HOPS + 1)
    wanted = tf.one_hot(hints[:, -steps:], config.grid * config.grid)
    return -tf.reduce_mean(tf.reduce_sum(wanted * tf.log(on_cells[:, -steps:] + 1e-9), [1, 2]))


def _optimize(
    config: Config, loss: tf.Tensor, wrap_optimizer: OptimizerWrapper
) -> Tuple[tf.Variable, tf.Operation, tf.train.ExponentialMovingAverage]:
    step = tf.train.get_or_create_global_step()
    rate = config.learning_rate
    if config.half_life:
        rate = tf.train.exponential_decay(rate, step, config.half_life, 0.5)
    optimizer = wrap_optimizer(tf.train.AdamOptimizer(rate))
    gradients, weights = zip(*optimizer.compute_gradients(loss))
    # The embedding table is tiny, and a dense update is both cheaper and simpler to aggregate.
    dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
    clipped, _ = tf.clip_by_global_norm(dense, config.clip_norm)
    update = optimizer.apply_gradients(list(zip(clipped, weights)), step)

    ema = tf.train.ExponentialMovingAverage(config.ema_decay)
    # Without this order, an average would take in the old or the new weight by chance.
    with tf.control_dependencies([update]):
        train_op = tf.group(ema.apply(weights), name="train")
    return step, train_op, ema
