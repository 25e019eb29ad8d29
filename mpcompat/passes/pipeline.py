"""Runs the passes over a graph, one batch of new nodes at a time."""

from typing import Any, Callable, Iterable, List, Sequence

from mpcompat.adapter import tf
from mpcompat.adapter.graphs import function_shapes, static_shapes
from mpcompat.graph.functions import Library, function_references
from mpcompat.graph.view import GraphView, Node, reach
from mpcompat.passes.chains import narrow_chains
from mpcompat.passes.context import Context
from mpcompat.passes.inline import inline_loops
from mpcompat.passes.loop_inputs import hoist_input_products
from mpcompat.passes.loop_sums import defer_loop_sums
from mpcompat.passes.lower import lower_products
from mpcompat.passes.saved_values import narrow_saved_values
from mpcompat.passes.unrolled_sums import merge_unrolled_sums
from mpcompat.policy.decision import is_candidate
from mpcompat.policy.options import Options
from mpcompat.policy.products import ALL_PRODUCTS
from mpcompat.policy.target import Target

Pass = Callable[[Context], None]


def _inline(context: Context) -> None:
    inline_loops(context.editor, context.library)


def passes_for(dtype: str, feeds_twins: bool) -> List[Pass]:
    """`feeds_twins` says that whoever runs the graph will feed `Context.twins` too."""
    passes: List[Pass] = [
        _inline,
        defer_loop_sums,
        merge_unrolled_sums,
        hoist_input_products,
        lower_products,
    ]
    # A float16 value is scaled for one product, so no other can use it.
    if dtype == "bfloat16":
        passes += [narrow_saved_values, narrow_chains]
    return [p for p in passes if feeds_twins or p not in (merge_unrolled_sums, narrow_chains)]


class Rewriter:
    """The rewritten form of a tf.Graph, which may still grow."""

    def __init__(self, graph: Any, target: Target, options: Options, feeds_twins: bool) -> None:
        self._graph = graph
        self._passes = passes_for(target.dtype, feeds_twins)
        self.view = GraphView(shapes=static_shapes(graph))
        self.library = Library(lambda function: function_shapes(graph, function))
        self.context = Context(self.view, self.library, target, options)
        self.versions = graph.graph_def_versions
        self._variants = 0

    def catch_up(self) -> List[Node]:
        """Rewrites the nodes that the graph has gained, and returns what they became."""
        graph_def = self._graph.as_graph_def()
        self.library.update(graph_def.library)
        if self.view.nodes:
            # A copy, so that each growth does not keep one more whole GraphDef alive.
            graph_def = tf.GraphDef(
                node=[n for n in graph_def.node if n.name not in self.view.nodes]
            )
        for proto in graph_def.node:
            self.context.editor.put(Node.from_proto(proto))
        self._run(self.context, self._passes)
        batch = [self.view.nodes[name] for name in self.context.editor.open]
        self.context.seal()
        return batch

    def graph_def(self, nodes: Sequence[Node]) -> Any:
        """The given nodes with the functions that they need."""
        graph_def = tf.GraphDef(versions=self.versions)
        for node in nodes:
            node.write(graph_def.node)
        functions, gradients = self.library.functions, self.library.gradients

        def used_by(users: Iterable[Any]) -> List[str]:
            names = [
                name
                for user in users
                for name in [user.op] + [ref.name for ref in function_references(user.attr)]
            ]
            return [name for name in names if name in functions]

        def needs(name: str) -> List[str]:
            gradient = [gradients[name]] if name in gradients else []
            return used_by(functions[name].node_def) + gradient

        for name in sorted(reach(used_by(nodes) if functions else (), needs)):
            graph_def.library.function.extend([functions[name]])
            if name in gradients:
                graph_def.library.gradient.add(function_name=name, gradient_func=gradients[name])
        return graph_def

    def _run(self, context: Context, passes: Sequence[Pass]) -> None:
        for rewrite in passes:
            rewrite(context)
        if self.library.functions:
            for node in [context.view.nodes[name] for name in context.editor.open]:
                if self.library.callees(node) and self._has_candidates(node):
                    context.editor.put(self._with_rewritten_callees(context, node))

    def _has_candidates(self, caller: Node) -> bool:
        inner = self.library.nodes_within(caller)
        return any(node.op in ALL_PRODUCTS and is_candidate(node) for node in inner)

    def _with_rewritten_callees(self, context: Context, caller: Node) -> Node:
        """Each call gets its own copy: keep_float32 and devices differ from call to call."""
        if caller.op in self.library.functions:
            return caller._replace(op=self._variant(context, caller, caller.op))
        copy = tf.NodeDef(attr=caller.attr)
        for reference in function_references(copy.attr):
            reference.name = self._variant(context, caller, reference.name)
        return caller._replace(attr=copy.attr)

    def _variant(self, outer: Context, caller: Node, function: str) -> str:
        body = self.library.body(function)
        body.add_result_nodes()
        context = Context(body.view, self.library, outer.target, outer.options)
        context.scope = "%s%s/" % (outer.scope, caller.name)
        context.device = caller.device or outer.device
        context.decisions = outer.decisions
        context.editor.open = dict.fromkeys(body.view.nodes)
        self._run(context, passes_for(outer.target.dtype, feeds_twins=True))
        self._variants += 1
        variant = "%s_mpcompat_%s_%d" % (function, outer.target.dtype, self._variants)
        self.library.add_variant(function, variant, body)
        return variant
