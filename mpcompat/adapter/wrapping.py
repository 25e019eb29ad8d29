"""Tells when a script asks TensorFlow for its loss-scale wrapper."""

import contextlib
from typing import Any, Callable, Iterator

from tensorflow.python.training.experimental import mixed_precision


@contextlib.contextmanager
def on_wrapping(callback: Callable[[], None]) -> Iterator[None]:
    before = mixed_precision._wrap_optimizer

    def wrap(*args: Any, **kwargs: Any) -> Any:
        callback()
        return before(*args, **kwargs)

    mixed_precision._wrap_optimizer = wrap
    try:
        yield
    finally:
        mixed_precision._wrap_optimizer = before
