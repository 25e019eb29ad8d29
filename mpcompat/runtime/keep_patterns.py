"""Notices keep_float32 patterns that match nothing, which are most likely typos."""

from typing import Iterable, List, Optional, Sequence

from mpcompat.errors import UsageError
from mpcompat.log import logger
from mpcompat.policy.options import covers, unmatched_message


class PatternCheck:
    """`fails_at_once` is for patterns that serve one graph. A block's may match a later graph."""

    def __init__(self, patterns: Sequence[str], fails_at_once: bool) -> None:
        self._unmatched = list(patterns)
        self._fails_at_once = fails_at_once
        self._products: Optional[List[str]] = None

    @property
    def pending(self) -> bool:
        return bool(self._unmatched)

    def see(self, nodes: Iterable[str], products: List[str]) -> None:
        """Takes the names of a graph that is about to run products."""
        names = list(nodes) + products
        self._unmatched = [p for p in self._unmatched if not any(covers(p, n) for n in names)]
        first, self._products = self._products is None, products
        if self._fails_at_once:
            self.finish()
        elif first and self._unmatched:
            logger.warning("mpcompat: so far, %s", unmatched_message(self._unmatched, products))

    def finish(self) -> None:
        if self._unmatched and self._products is not None:
            raise UsageError(unmatched_message(self._unmatched, self._products))
