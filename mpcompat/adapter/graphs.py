"""Reading a user's tf.Graph, and growing a graph that has no Python operations."""
import contextlib
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Tuple

from tensorflow.core.framework import function_pb2, variable_pb2
from tensorflow.python.client import session as session_lib
from tensorflow.python.framework import c_api_util

from mpcompat.adapter import VERSION, tf

c_api = session_lib.tf_session
FunctionDef = function_pb2.FunctionDef
VariableDef = variable_pb2.VariableDef
Shape = Optional[Tuple[Optional[int], ...]]


def split_tensor(tensor: str) -> Tuple[str, int]:
    """("a/b", 1) for "a/b:1"."""
    node, _, port = tensor.partition(":")
    return node, int(port or 0)


def as_shape(shape: Any) -> Shape:
    """A TensorShape or its proto as a tuple with None for unknown sizes; None if rankless."""
    shape = tf.TensorShape(shape)
    return None if shape.ndims is None else tuple(shape.as_list())


def static_shapes(graph: Any) -> Callable[[str], Shape]:
    """Looks up the shapes that TensorFlow inferred while `graph` was built."""

    def shape_of(tensor: str) -> Shape:
        node, port = split_tensor(tensor)
        try:
            return as_shape(graph.get_operation_by_name(node).outputs[port].shape)
        except (KeyError, IndexError):
            return None

    return shape_of


def function_shapes(graph: Any, function: Any) -> Callable[[str], Shape]:
    """The same for a FunctionDef of `graph`. Only functions traced in this process have any."""
    body = getattr(graph._get_function(function.signature.name), "graph", None)
    if body is None:
        return lambda tensor: None
    arguments = dict(zip((arg.name for arg in function.signature.input_arg), body.inputs))
    inner = static_shapes(body)
    return lambda name: as_shape(arguments[name].shape) if name in arguments else inner(name)


def source_frames(graph: Any, node: str) -> List[Tuple[str, int]]:
    """The (file, line) stack that created a node, outermost first."""
    return [(frame[0], frame[1]) for frame in graph.get_operation_by_name(node).traceback]


@contextlib.contextmanager
def extending(graph: Any) -> Iterator[None]:
    """Makes one of mpcompat's own graphs the default, even if the user's code finalized it."""
    finalized = graph.finalized
    graph._unsafe_unfinalize()
    with graph.as_default():
        yield
    if finalized:
        graph.finalize()


def components(variable: Any) -> List[Any]:
    """The copies of a mirrored variable; any other variable alone."""
    return list(getattr(variable, "_values", None) or [variable])


def _with_handle(graph: Any, call: Callable[..., Any], *args: Any) -> Any:
    if hasattr(graph._c_graph, "get"):  # a scoped handle from 2.10 on
        with graph._c_graph.get() as handle:
            return call(handle, *args)
    return call(graph._c_graph, *args)


class NativeGraph:
    """A graph that lives in TensorFlow's C library alone, which makes importing much cheaper."""

    def __init__(self) -> None:
        self.owner = tf.Graph()
        self._operations: Dict[str, Any] = {}
        self._position = 0

    def operation(self, name: str) -> Any:
        return self._operations[name]

    def _index_new_operations(self, handle: Any) -> None:
        # 2.x has no lookup by name at this level.
        while True:
            operation, position = c_api.TF_GraphNextOperation(handle, self._position)
            if operation is None:
                return
            self._operations[c_api.TF_OperationName(operation)] = operation
            self._position = position

    def output(self, tensor: str) -> Any:
        node, port = split_tensor(tensor)
        return c_api_util.tf_output(self.operation(node), port)

    def extend(self, graph_def: Any, earlier_inputs: Iterable[str]) -> None:
        """Adds nodes. `earlier_inputs` are their inputs, `^control` too, that are already here."""
        scoped = c_api_util.ScopedTFImportGraphDefOptions()
        for name in earlier_inputs:
            if name.startswith("^"):
                c_api.TF_ImportGraphDefOptionsRemapControlDependency(
                    scoped.options, name[1:], self.operation(name[1:]))
            else:
                c_api.TF_ImportGraphDefOptionsAddInputMapping(
                    scoped.options, *split_tensor(name), self.output(name))

        # The importer rejects colocation with earlier nodes; 1.14 cannot be told otherwise.
        colocations: Dict[str, bytes] = {}
        if VERSION >= (1, 15):
            c_api.TF_ImportGraphDefOptionsSetValidateColocationConstraints(scoped.options, False)
        else:
            for node in graph_def.node:
                if "_class" in node.attr:
                    colocations[node.name] = node.attr["_class"].SerializeToString()
                    del node.attr["_class"]

        with c_api_util.tf_buffer(graph_def.SerializeToString()) as data:
            c_api_util.ScopedTFImportGraphDefResults(_with_handle(
                self.owner, c_api.TF_GraphImportGraphDefWithResults, data, scoped.options))
        _with_handle(self.owner, self._index_new_operations)
        for name, value in colocations.items():
            with c_api_util.tf_buffer(value) as data:
                _with_handle(self.owner, c_api.SetAttr, self.operation(name), "_class", data)
