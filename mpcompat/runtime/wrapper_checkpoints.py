"""Reads checkpoints that were written under TensorFlow's own loss-scale wrapper.

The wrapper builds the optimizer inside a cond, so Adam's `beta1_power` is saved as
`cond_1/beta1_power`. A Saver that misses such keys is fed the names that the checkpoint has.
"""

import collections
import re
from typing import Any, Dict, Iterable, List, Sequence

import numpy as np

from mpcompat.adapter import tf
from mpcompat.adapter.sessions import Request
from mpcompat.graph.view import GraphView, canonical, node_of
from mpcompat.log import logger

_COND = re.compile(r"(?<![^/])cond(_\d+)?/")
_NUMBER = re.compile(r"_\d+$")


def renamed_keys(view: GraphView, request: Request, values: Sequence[Any]) -> Dict[str, Any]:
    """The feeds that make a failed restore succeed; none if it failed for another reason."""
    fed = dict(zip(map(canonical, request.feeds), values))
    needed = view.ancestors(map(node_of, request.fetches + request.targets), fed)
    restores = [node for node in map(view.nodes.get, needed) if node and node.op == "RestoreV2"]
    if not restores or any(n.inputs[0] not in fed or n.inputs[1] in fed for n in restores):
        return {}
    asked = {n.inputs[1]: list(map(bytes.decode, view.constant(n.inputs[1]))) for n in restores}
    prefix = tf.compat.as_str(fed[restores[0].inputs[0]].item())
    if not tf.train.checkpoint_exists(prefix):
        return {}
    stored = set(tf.train.load_checkpoint(prefix).get_variable_to_shape_map())
    wanted = {key for keys in asked.values() for key in keys}

    spare = _by_stem(key for key in stored - wanted if _COND.search(key))
    renames: Dict[str, str] = {}
    for stem, missing in _by_stem(wanted - stored).items():
        if len(missing) != len(spare[stem]):
            return {}
        renames.update(zip(missing, spare[stem]))
    if not renames:
        return {}
    logger.info(
        "mpcompat: the checkpoint comes from TensorFlow's loss-scale wrapper; reading %s.",
        ", ".join("%s from %s" % pair for pair in sorted(renames.items())),
    )
    return {
        tensor + ":0": np.array([renames.get(key, key).encode() for key in keys], dtype=object)
        for tensor, keys in asked.items()
    }


def _by_stem(keys: Iterable[str]) -> Dict[str, List[str]]:
    """Groups keys that differ only in conds and numbering, in the order they were made."""
    groups: Dict[str, List[str]] = collections.defaultdict(list)
    for key in sorted(keys, key=lambda key: (len(key), key)):
        groups[_NUMBER.sub("", _COND.sub("", key))].append(key)
    return groups
