"""`outputs/RECIPE/ASSET`: a link to each current result. Copying a project can turn one into a folder."""

import os
from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.store.atomic import aside, read_json
from lm_assets.store.result import MANIFEST, Result
from lm_assets.store.store import Store
from lm_assets.store.versioned_json import now

TAGS = "tags"
"""The folder of the tags' links. A recipe of that name can share it, since no tag has an asset's name."""
PAUSED = "paused"
"""The link to a variant's model as far as its sweep has trained it."""


def asset_label(recipe: str, asset: str) -> str:
    return asset if recipe == "default" else f"{recipe}/{asset}"


def output_path(store: Store, recipe: str, asset: str) -> Path:
    return store.project / "outputs" / recipe / asset


def fingerprint_at(path: Path) -> str | None:
    """The fingerprint of the result that a link names, or that a folder is a copy of."""
    return _result_at(path)[1]


def _result_at(path: Path) -> tuple[str | None, str | None]:
    if path.is_symlink():
        return path.readlink().parent.name, path.readlink().name
    manifest = read_json(path / MANIFEST)
    fields = manifest if isinstance(manifest, dict) else {}
    return fields.get("asset"), fields.get("fingerprint")


def current_outputs(store: Store) -> dict[tuple[str, str], str]:
    """The fingerprint of each recipe's assets."""
    paths = (path for path in sorted(store.project.glob("outputs/*/*")) if "." not in path.name)
    return {
        (path.parent.name, path.name): result
        for path in paths
        if (result := fingerprint_at(path)) and (path.parent.name != TAGS or _result_at(path)[0] == path.name)
    }


def current_output(store: Store, recipe: str, asset: str) -> Result:
    fingerprint = fingerprint_at(output_path(store, recipe, asset))
    if fingerprint and (result := store.find(asset, fingerprint)):
        return result
    key, state = asset_label(recipe, asset), "is missing or damaged" if fingerprint else "has not been built"
    raise UserError(f"{key} {state}; run `lm-assets build {key}`.")


def set_output(store: Store, recipe: str, result: Result) -> None:
    set_link(store, output_path(store, recipe, result.manifest["asset"]), result)


def remove_link(link: Path) -> None:
    if link.is_symlink():
        link.unlink()


def set_link(store: Store, link: Path, result: Result) -> None:
    """A reader finds the old result or the new one, and never neither."""
    target, copied = result.path.resolve(), link.exists() and not link.is_symlink()
    if link.resolve() == target or (copied and read_json(link / MANIFEST) == result.manifest):
        return
    if copied:  # It may have been edited since.
        kept = link.rename(link.with_name(f"{link.name}.kept-{now().replace(':', '')}"))
        store.notices.append(f"{link.relative_to(store.project)} was no link, so it is kept as {kept.name}.")
    link.parent.mkdir(parents=True, exist_ok=True)
    draft = aside(link)
    draft.symlink_to(os.path.relpath(target, link.parent.resolve()), target_is_directory=True)
    draft.replace(link)
