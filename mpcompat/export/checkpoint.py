"""A model's checkpoint, as its Saver sees it."""

import contextlib
from typing import Any, Container, Dict, Iterable, List, Mapping, NamedTuple, Optional

import numpy as np

from mpcompat.adapter import tf
from mpcompat.adapter.side_sessions import side_session
from mpcompat.errors import UsageError
from mpcompat.graph.editor import Editor, with_attrs
from mpcompat.graph.variables import variable_behind
from mpcompat.graph.view import GraphView, Node, node_of, output

_ASSIGNMENTS = ("Assign", "AssignVariableOp")


class Entry(NamedTuple):
    key: str
    part: str  # which slice of a partitioned variable; empty for a whole one
    dtype: str


class Saver:
    """The nodes of a MetaGraph's own Saver."""

    def __init__(self, view: GraphView, saver_def: Any) -> None:
        ends = [node_of(saver_def.restore_op_name), node_of(saver_def.save_tensor_name)]
        own = view.ancestors(name for name in ends if name in view.nodes)
        self._view = view
        self._nodes = [
            node
            for node in view.nodes.values()
            if node.name in own and node.op in ("RestoreV2", "SaveV2")
        ]
        self.entries: List[Entry] = []
        self.variables: Dict[str, Entry] = {}
        for node in self._nodes:
            for port, entry in enumerate(self._entries(node) if node.op == "RestoreV2" else ()):
                self.entries.append(entry)
                variable = self._restored_by(output(node.name, port))
                if variable:
                    self.variables[variable] = entry

    def store_as(self, keys: Container[str], dtype: str, editor: Editor) -> None:
        """Makes the Saver read and write some keys in 16 bits. Their variables stay float32."""
        for node in (self._view.nodes[node.name] for node in self._nodes):
            entries, inputs = self._entries(node), list(node.inputs)
            for port in (port for port, entry in enumerate(entries) if entry.key in keys):
                if node.op == "SaveV2":
                    inputs[3 + port] = editor.add(
                        node, "Cast", inputs[3 + port], SrcT="float32", DstT=dtype
                    )
                else:
                    stored = output(node.name, port)
                    editor.redirect(
                        stored, editor.add(node, "Cast", stored, SrcT=dtype, DstT="float32")
                    )
            dtypes = tuple(dtype if entry.key in keys else entry.dtype for entry in entries)
            editor.put(with_attrs(node._replace(inputs=tuple(inputs)), dtypes=dtypes))

    def _entries(self, node: Node) -> List[Entry]:
        keys, parts = map(self._view.constant, node.inputs[1:3])
        return [
            Entry(key.decode(), part.decode(), tf.as_dtype(enum).name)
            for key, part, enum in zip(keys, parts, node.attr["dtypes"].list.type)
        ]

    def _restored_by(self, tensor: str) -> Optional[str]:
        for user in self._view.consumers(tensor):
            if user.op in _ASSIGNMENTS:
                return variable_behind(self._view, user.inputs[0])
            if user.op in ("Identity", "Cast"):
                return self._restored_by(user.name)
        return None


def read(prefix: str, entries: Iterable[Entry]) -> Dict[Entry, Any]:
    wanted = list(dict.fromkeys(entries))
    keys, parts, dtypes = zip(*wanted)
    with tf.Graph().as_default():
        tensors = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=keys,
            shape_and_slices=parts,
            dtypes=list(map(tf.as_dtype, dtypes)),
        )
        try:
            values = _run(tensors, {})
        except tf.errors.OpError as error:
            raise UsageError(
                "The checkpoint %s does not fit its graph: %s. Save or copy the model again."
                % (prefix, error.message.partition("\n")[0])
            ) from None
    return {
        entry: np.array(value, tf.as_dtype(entry.dtype).as_numpy_dtype)
        for entry, value in zip(wanted, values)
    }


def write(prefix: str, values: Mapping[Entry, Any]) -> None:
    keys, parts, dtypes = zip(*values)
    with tf.Graph().as_default():
        tensors = [tf.placeholder(dtype) for dtype in dtypes]
        _run(
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=keys, shape_and_slices=parts, tensors=tensors
            ),
            dict(zip(tensors, values.values())),
        )


def _run(fetches: Any, feeds: Any) -> Any:
    graph = tf.get_default_graph()
    config = tf.ConfigProto(device_count={"GPU": 0})
    with contextlib.closing(side_session(graph, graph, config)) as session:
        return session.run(fetches, feeds)
