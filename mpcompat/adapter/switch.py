"""TensorFlow's own enable_/disable_mixed_precision_graph_rewrite switch."""

import contextlib
from typing import Any, Iterator, Optional, Tuple

from tensorflow.python.eager import context
from tensorflow.python.training.experimental import mixed_precision
from tensorflow.python.training.experimental import mixed_precision_global_state as _state

from mpcompat.adapter import tf

_FLAG = next(
    name
    for name in (
        "_mixed_precision_graph_rewrite_is_enabled",  # 2.5 on
        "mixed_precision_graph_rewrite_is_enabled",
        "mixed_precision_is_enabled",  # 1.14
    )
    if hasattr(_state, name)
)
_OPTION = "auto_mixed_precision"

# The flag that Sessions read, and the optimizer option, which is None until someone sets it.
State = Tuple[bool, Optional[bool]]


def is_on() -> bool:
    return getattr(_state, _FLAG)


def save() -> State:
    return is_on(), context.context()._optimizer_experimental_options.get(_OPTION)


def restore(state: State) -> None:
    flag, option = state
    setattr(_state, _FLAG, flag)
    tf.config.optimizer.set_experimental_options({_OPTION: option})
    if option is None:
        del context.context()._optimizer_experimental_options[_OPTION]


def turn(on: bool) -> None:
    # In eager mode the option would put tf.functions under TensorFlow's rewrite, unscaled.
    restore((on, save()[1] if on and tf.executing_eagerly() else on))


@contextlib.contextmanager
def optimizers_left_unwrapped() -> Iterator[None]:
    """Makes the switch return the optimizer that it was given, with no loss scale."""
    stock = mixed_precision._wrap_optimizer

    def wrap(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # Eager code runs no Session, so it still needs its loss scale.
        return stock(optimizer, *args, **kwargs) if tf.executing_eagerly() else optimizer

    mixed_precision._wrap_optimizer = wrap
    try:
        yield
    finally:
        mixed_precision._wrap_optimizer = stock
