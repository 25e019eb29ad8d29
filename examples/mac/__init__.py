"""A MAC network (Hudson and Manning, 2018) that answers questions about generated scenes."""

import importlib.util
import os

# From TensorFlow 2.16, tf.nn.rnn_cell and tf.layers need tf-keras, which has to be chosen before
# TensorFlow is imported. Choosing it when it is not installed would break Keras.
if importlib.util.find_spec("tf_keras"):
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
