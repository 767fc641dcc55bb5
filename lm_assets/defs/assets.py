"""The assets. Each unpartitioned one first builds and reports whatever it lacks upstream."""

from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import Any

import dagster as dg

from lm_assets.assets.kinds import kind_of
from lm_assets.data.readers.source_file import partition_name
from lm_assets.defs.catalogue import Catalogue, asset_key, identifier
from lm_assets.defs.checks import report_checks
from lm_assets.defs.console import plain_failures
from lm_assets.defs.gpu_pool import gpu_op, watch_pool
from lm_assets.defs.metadata import describe
from lm_assets.defs.reporting import refresh, report
from lm_assets.defs.skipping import reason_to_skip, skip
from lm_assets.defs.staleness import CODE_VERSION, record_version
from lm_assets.engine.builder import Builder
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, with_upstream
from lm_assets.errors import UserError

_AFTER = {"after": dg.In(dg.Nothing)}
_UNLESS_SKIPPED = dg.Out(dg.Nothing, is_required=False)


def recipe_assets(catalogue: Catalogue) -> list[dg.AssetsDefinition]:
    assets = [_graph_asset(catalogue, name) for name in catalogue.specs if name not in catalogue.partitioned]
    return [_file_assets(catalogue), *assets] if catalogue.partitioned else assets


@lru_cache(maxsize=8)
def _run_state(run_id: str) -> tuple[set[str], set[str]]:
    """What the ops of a Dagster run share: the notices given, and the recipes that were warmed up for."""
    return set(), set()


def _builder(context: Any, graph: Graph) -> Builder:
    noticed, warmed = _run_state(context.run.run_id)
    if graph.name not in warmed:
        warmed.add(graph.name)
        keys = context.run.asset_selection
        graph.warm_up(asset for asset in graph.layout if not keys or asset_key(graph.name, asset) in keys)
    return Builder(graph.store, context.log.info, noticed)


def _built(
    context: Any, graph: Graph, builder: Builder, nodes: list[Node], always: Collection[Node] = ()
) -> Iterator[Any]:
    """What was built is reported even where something else fails."""
    try:
        builder.ensure(nodes)
    except UserError:
        yield from report(context, graph, builder, always)
        raise
    yield from report(context, graph, builder, always)


def _file_assets(catalogue: Catalogue) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=f"{identifier(catalogue.name)}_read_and_tokenize",
        specs=[catalogue.specs[asset] for asset in catalogue.partitioned],
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def files(context: dg.AssetExecutionContext) -> Iterator[Any]:
        _watch(context)
        # Events, not outputs: an output would give every partition the same data version.
        with plain_failures():
            graph, wanted = catalogue.graph(), set(context.partition_keys)
            if not wanted:
                raise UserError("The partitions have moved since this range was chosen; choose them again.")
            sources = [file for file in graph.resolved.sources if file.partition in wanted]
            selected = context.selected_asset_keys
            assets = [name for name in catalogue.partitioned if catalogue.key(name) in selected]
            nodes = [graph.file_node(asset, file) for file in sources for asset in assets]
            for gone in wanted - {file.partition for file in sources}:
                context.log.warning(f"{partition_name(gone)} is no longer one of the recipe's files.")
            yield from _built(context, graph, _builder(context, graph), nodes, set(nodes))
        selection, shards = context.run.asset_selection, catalogue.key("packed_shards")
        if "packed_shards" in assets and (not selection or catalogue.key("training_set") in selection):
            # Dagster skips the rest of the run without an output. The next op puts the versions right.
            yield dg.MaterializeResult(asset_key=shards)
        elif "packed_shards" in assets:  # A renamed file is a new partition, but changes no result.
            yield from refresh(context, graph, "packed_shards")
        for asset in (asset for asset in assets if asset not in catalogue.followed):
            users = (catalogue.key(name) for name, entry in catalogue.assets.items() if asset in entry.inputs)
            if not selection or not set(users).isdisjoint(selection):
                yield dg.MaterializeResult(asset_key=catalogue.key(asset))

    return files


def _watch(context: Any) -> None:
    watch_pool(context.instance, context.run.run_id, context.job_def.executor_def.name == "in_process")


def _graph_asset(catalogue: Catalogue, asset: str) -> dg.AssetsDefinition:
    """Several ops, since Dagster reads an op's provenance before it runs, and a pool binds an entire op."""
    spec, name = catalogue.specs[asset], f"{identifier(catalogue.name)}_{asset}"
    inputs = {f"input_{number}": dep.asset_key for number, dep in enumerate(spec.deps)}
    entry, kind, on_gpu = catalogue.assets[asset], kind_of(asset), gpu_op(catalogue.project)

    def present_graph() -> Graph:
        graph = catalogue.graph()
        if asset not in graph.layout:
            raise UserError(f"The recipe `{graph.name}` has no `{asset}` now; reload the definitions.")
        return graph

    def upstream(context: dg.OpExecutionContext, wanted: Callable[[Node], bool]) -> Iterator[Any]:
        with plain_failures():
            graph = present_graph()
            if not (reason := reason_to_skip(context.run, catalogue, graph, asset)):
                nodes = list(filter(wanted, with_upstream(graph.node(asset).needs)))
                (builder := _builder(context, graph)).goals.append(graph.node(asset))
                yield from _built(context, graph, builder, nodes)
                reason = reason_to_skip(context.run, catalogue, graph, asset)  # Its inputs may give one.
        if reason:
            return skip(context, spec.key, reason)
        yield dg.Output(None)

    @dg.op(name=f"{name}_inputs", ins={key: dg.In(dg.Nothing) for key in inputs}, out=_UNLESS_SKIPPED)
    def build_inputs(context: dg.OpExecutionContext) -> Iterator[Any]:
        _watch(context)
        yield from upstream(context, lambda node: not any(need.gpu for need in with_upstream([node])))

    @dg.op(name=f"{name}_gpu_inputs", ins=_AFTER, out=_UNLESS_SKIPPED, **on_gpu)
    def build_gpu_inputs(context: dg.OpExecutionContext) -> Iterator[Any]:
        yield from upstream(context, lambda node: True)

    @dg.op(name=f"{name}_build", ins=_AFTER, out=dg.Out(dg.Nothing), **(on_gpu if kind.gpu else {}))
    def build(context: dg.OpExecutionContext) -> Iterator[Any]:
        with plain_failures():
            graph = present_graph()
            node, builder = graph.node(asset), _builder(context, graph)
            result = builder.result(node)
        if builder.built - {node}:  # A file changed between the ops.
            yield from report(context, graph, builder, skip=node)
        built = node in builder.built
        if summary := kind.summary(graph, result, built):
            context.log.info(summary)
        yield dg.Output(
            None,
            metadata=describe(graph, result, built),
            data_version=dg.DataVersion(node.fingerprint),
            tags={CODE_VERSION: record_version(graph, asset)},
        )
        if entry.inputs != graph.layout[asset]:  # Dagster has recorded the inputs that it knows of.
            context.log.warning(f"The recipe now gives {asset} other inputs; reload the definitions.")
            yield from report(context, graph, builder, {node})
        report_checks(context.instance, context.run.run_id, graph, result)
        yield from refresh(context, graph, asset)

    def wiring(**upstream_assets: Any) -> Any:
        ready = build_inputs(**upstream_assets)
        return build(after=build_gpu_inputs(after=ready) if entry.gpu_upstream else ready)

    return dg.AssetsDefinition.from_graph(
        dg.graph(name=name, ins={key: dg.GraphIn() for key in inputs})(wiring),
        keys_by_input_name=inputs,
        keys_by_output_name={"result": spec.key},
        group_name=spec.group_name,
        descriptions_by_output_name={"result": spec.description or ""},
        tags_by_output_name={"result": spec.tags},
        code_versions_by_output_name={"result": spec.code_version},
    )
