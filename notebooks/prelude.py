"""What each notebook starts with: a quiet TensorFlow in graph mode, and the repository's path."""

import importlib.util
import os
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
warnings.simplefilter("ignore")
os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TQDM_DISABLE="1")
if importlib.util.find_spec("tf_keras"):
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # tf.layers and the RNN cells, from 2.16 on

import matplotlib.pyplot as plt  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402

tf.logging.set_verbosity(tf.logging.ERROR)
tf.disable_v2_behavior()
TF1 = tf.__version__.startswith("1.")

__all__ = ["TF1", "np", "plt", "tf"]
