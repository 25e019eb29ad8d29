"""`mpcompat.ema_weights`."""

import contextlib
from typing import Any, Iterator

from mpcompat.adapter import sessions
from mpcompat.errors import UsageError
from mpcompat.runtime.averages import NO_AVERAGES, averages_in
from mpcompat.runtime.driver import Driver, this_thread
from mpcompat.runtime.substitution import Substitution


@contextlib.contextmanager
def ema_weights(sess: Any, ema: Any = None) -> Iterator[Any]:
    """Makes this thread's runs of `sess` read the moving averages in place of the variables.

    Nothing is written or copied. Updating an averaged variable in the block is refused, and a
    Saver still writes the training weights.

    Args:
      sess: any tf.Session, or a MonitoredSession.
      ema: the ExponentialMovingAverage to use. None finds the averages in the graph.
    """
    session = sessions.raw_session(sess)
    if session is None:
        raise UsageError(
            "ema_weights needs an open Session or MonitoredSession, not %r. For an Estimator, "
            "pass hooks=[mpcompat.EmaHook(estimator)] to evaluate or predict." % (sess,)
        )
    _substitution(session, ema)  # fails now, if it is going to
    this_thread.substitutes.append((sess, lambda running: _substitution(running, ema)))
    try:
        yield sess
    finally:
        this_thread.substitutes.pop()
    recovered = sessions.raw_session(sess)
    if recovered is not None and sessions.driver_of(recovered) is None:
        raise RuntimeError(
            "The MonitoredSession reconnected inside ema_weights, and its later runs read the "
            "training weights. Evaluate again, or keep it inside mpcompat.mixed_precision()."
        )


def _substitution(session: Any, ema: Any) -> Substitution:
    if sessions.driver_of(session) is None:
        sessions.attach_driver(session, Driver())
    driver, graph = sessions.driver_of(session), session.graph
    with driver.lock:
        version, known = driver.substitutions.get(ema, (None, None))
        if version != graph.version:
            averages = averages_in(graph, ema)
            if not averages:
                raise UsageError(NO_AVERAGES)
            if known is None or known.replacements != averages:
                known = Substitution(averages)
            driver.substitutions[ema] = (graph.version, known)
        return known
