"""What the project's recipes would use if they were built now, for `gc` to keep."""

from collections.abc import Iterable, Iterator
from functools import cache

from lm_assets.assets.kinds import open_graph
from lm_assets.assets.sweep.pausing import pauses
from lm_assets.engine.node import with_upstream
from lm_assets.errors import UserError
from lm_assets.recipe.loader import is_built_in, recipe_names
from lm_assets.store.records import all_builds, last_builds
from lm_assets.store.store import Store


def wanted_fingerprints(store: Store, variants: Iterable[str] = ()) -> Iterator[str]:
    """`variants` are those of `--set` that count as recipes."""

    @cache
    def manifests(asset: str) -> list[dict]:
        return list(filter(None, (store.manifest(*entry) for entry in store.stored(asset))))

    out_of_reach = []
    for name in [*recipe_names(store.project), *variants]:
        if is_built_in(store.project, name) and not last_builds(store, name):
            continue
        try:
            graph = open_graph(store, name)
            last = graph.node("evaluation" if "evaluation" in graph.layout else graph.recipe.result_asset)
            for node in with_upstream([last, *pauses(graph)]):
                if not node.pending:
                    yield node.fingerprint
                else:  # Until its data is built, it may turn out to be any that has its settings.
                    alike = (m for m in manifests(node.asset) if m["settings"] == node.settings)
                    yield from (manifest["fingerprint"] for manifest in alike)
        except UserError:  # A typo, or data that is out of reach.
            out_of_reach.append(name)
    for record in all_builds(store) if out_of_reach else ():
        if any(f"{record['recipe']}-".startswith(f"{name}-") for name in out_of_reach):  # Its variants too.
            yield record["fingerprint"]
