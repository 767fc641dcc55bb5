"""`lm-assets lock`."""

from lm_assets.assets.kinds import open_graph
from lm_assets.engine.resolve.model_files import latest_commit
from lm_assets.errors import UserError
from lm_assets.recipe.loader import all_recipes, is_built_in
from lm_assets.registry.opening import open_project
from lm_assets.store.hub_lock import FILE, read_lock, write_lock


def run(update: list[str] | None) -> None:
    store = open_project()
    for name in (names := all_recipes(store.project)):
        if not is_built_in(store.project, name) or len(names) == 1:
            graph = open_graph(store, name)
            graph.node("evaluation" if "evaluation" in graph.layout else graph.recipe.result_asset)
    store.lock_commits()
    before = read_lock(store.project)
    repositories = {reference: reference[1].rpartition("@")[0] for reference in before}
    if unknown := set(update or ()) - set(repositories.values()):
        listed = ", ".join(repositories.values()) or "nothing"
        raise UserError(f"--update: {FILE} has no `{min(unknown)}`; it has {listed}.")
    chosen = [] if update is None else [key for key in before if not update or repositories[key] in update]
    after = before | {reference: latest_commit(*reference) for reference in chosen}
    if after != before:
        write_lock(store.project, after)
    for reference, commit in after.items():
        print(
            f"{reference[1]}  {commit}"
            + (f"  (was {before[reference][:12]})" * (commit != before[reference]))
        )
    if not after:
        print("No recipe names a branch or a tag on the Hub, so there is nothing to lock.")
