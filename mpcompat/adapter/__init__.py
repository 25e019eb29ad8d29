"""The only package with private TensorFlow imports or version checks."""

from mpcompat.errors import require_tensorflow

require_tensorflow()

import tensorflow.compat.v1 as tf  # noqa: E402

VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])

__all__ = ["VERSION", "tf"]
