"""Runs a graph with other variables in place of some, writing and copying nothing.

TensorFlow can connect one tensor in place of another for a single callable. The nodes stay the
same, so iterators, queues and random streams are shared with the Session's other runs.
"""

from typing import Any, Dict, List, NamedTuple, Sequence, Set, Tuple

from mpcompat.adapter import sessions, tf
from mpcompat.adapter.graphs import split_tensor
from mpcompat.adapter.sessions import CallableOptions, Native, Request
from mpcompat.errors import UsageError
from mpcompat.graph.variables import (
    REFERENCE_FORWARDERS,
    REFERENCE_VARIABLES,
    accessors,
    takes_reference,
    writers,
)
from mpcompat.graph.view import GraphView, Node, canonical, node_of
from mpcompat.runtime.driver import Plan

_SAVES = ("SaveV2", "Save", "SaveSlices")
_SAME_PREDICATE = ("Identity", "Squeeze", "Enter", "Switch", "PlaceholderWithDefault")


class _Wiring(NamedTuple):
    connections: Dict[str, str]  # for each replaced tensor, its replacement
    updates: List[Tuple[str, Node]]  # with the variable that each would change


class Substitution:
    """Serves one Session."""

    def __init__(self, replacements: Dict[str, str]) -> None:
        self.replacements = replacements
        self._wirings: Dict[Request, _Wiring] = {}
        self._handles: Dict[Any, Any] = {}

    def call(
        self, session: Any, plan: Plan, values: Any, options: Any, run_metadata: Any = None
    ) -> Any:
        """Like `run`, with protobuf messages for C buffers."""
        with sessions.buffer_into(run_metadata) as metadata:
            return self._run(session, plan, values, options.SerializeToString(), metadata)

    def run(self, session: Any, plan: Plan, values: Any, options: Any, metadata: Any) -> Any:
        return self._run(session, plan, values, sessions.read_buffer(options), metadata)

    def _run(self, session: Any, plan: Plan, values: Any, options: bytes, metadata: Any) -> Any:
        driver, request, values = sessions.driver_of(session), plan.request, plan.values(values)
        key = (request, options)
        with driver.lock:
            if request not in self._wirings:
                self._wirings[request] = self._wire(session, request)
            wiring = self._wirings[request]
            if wiring.updates:
                _refuse_updates(driver.executed_graph(session)[0], wiring, request, values)
            if key not in self._handles:
                self._handles[key] = Native(session).make_callable(
                    driver.in_native_names(_callable_options(request, wiring, options))
                )
        return Native(session).call(self._handles[key], values, metadata)

    def _wire(self, session: Any, request: Request) -> _Wiring:
        driver = sessions.driver_of(session)
        driver.plan(session, Request(targets=(*self.replacements, *self.replacements.values())))
        view, library = driver.executed_graph(session)
        fed = set(map(canonical, request.feeds))
        fetched = [node_of(t) for t in request.fetches if canonical(t) not in fed]
        needed = view.ancestors(fetched + list(request.targets), fed)
        if any(view.nodes[name].op in _SAVES for name in needed):
            # A checkpoint always holds the true state, so that training can resume from it.
            return _Wiring({}, [])
        updates = [
            (name, writer)
            for name in (*self.replacements, *self.replacements.values())
            if name in needed
            for writer in writers(view, view.nodes[name], library)
            if writer.name in needed
        ]
        connections = {
            tensor + ":0": replacement + ":0"
            for name, replacement in self.replacements.items()
            if name in needed and name not in fed
            for tensor in _entrances(view, view.nodes[name], needed)
            if tensor not in fed
        }
        return _Wiring(connections, updates)


def _entrances(view: GraphView, variable: Node, needed: Set[str]) -> List[str]:
    """The tensors through which a run reads a variable."""
    direct = [user for user in view.consumers(variable.name) if user.name in needed]
    by_reference = [user for user in direct if takes_reference(user, variable.name)]
    if variable.op not in REFERENCE_VARIABLES or not by_reference:
        return [variable.name]
    # A connection carries a value, so it has to begin after the nodes that need the reference.
    snapshots = [user.name for user in direct if user.op == "Identity"]
    for user in accessors(view, variable):
        reads = not any(takes_reference(user, tensor) for tensor in user.inputs)
        if reads and user.name in needed and user.name not in snapshots:
            raise UsageError(
                "%r reads the reference variable %r inside a loop or cond, where ema_weights "
                "cannot put its average. Use the variable itself in place of read_value(), use "
                "resource variables, or use mpcompat.TrainEval." % (user.name, variable.name)
            )
    return snapshots


def _refuse_updates(
    view: GraphView, wiring: _Wiring, request: Request, values: Sequence[Any]
) -> None:
    fed = dict(zip(map(canonical, request.feeds), values))
    for variable, update in wiring.updates:
        if not _in_untaken_branch(view, update, fed):
            raise UsageError(
                "This run would change %r (through %r) inside ema_weights, where averaged "
                "variables and their averages are read-only. Train, initialize and restore outside "
                "the block." % (variable, update.name)
            )


def _in_untaken_branch(view: GraphView, update: Node, fed: Dict[str, Any]) -> bool:
    """Whether the feeds switch an update off, as `is_training=False` does for batch norm."""
    tensor = update.inputs[0]
    while view.producer(tensor).op in REFERENCE_FORWARDERS | {"Switch", "Enter", "Identity"}:
        node = view.producer(tensor)
        if node.op.endswith("Switch"):
            taken = _value_of(view, node.inputs[1], fed)
            if taken is not None and bool(taken) != bool(split_tensor(tensor)[1]):
                return True
        tensor = node.inputs[0]
    return False


def _value_of(view: GraphView, tensor: str, fed: Dict[str, Any]) -> Any:
    while tensor not in fed and view.producer(tensor).op in _SAME_PREDICATE:
        tensor = view.producer(tensor).inputs[0]
    return fed[tensor] if tensor in fed else view.constant(tensor)


def _callable_options(request: Request, wiring: _Wiring, run_options: bytes) -> Any:
    options = CallableOptions(
        feed=request.feeds,
        target=request.targets,
        fetch=[wiring.connections.get(tensor, tensor) for tensor in request.fetches],
        run_options=tf.RunOptions.FromString(run_options),
    )
    for tensor, replacement in wiring.connections.items():
        options.tensor_connection.add(from_tensor=replacement, to_tensor=tensor)
    return options
