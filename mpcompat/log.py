"""The `mpcompat` logger."""

import logging

logger = logging.getLogger("mpcompat")
logger.setLevel(logging.INFO)

# Most legacy scripts never configure logging; those that do must not see each line twice.
_fallback = logging.StreamHandler()
_fallback.addFilter(lambda record: not logging.root.handlers)
logger.addHandler(_fallback)
