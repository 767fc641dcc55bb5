"""Chooses the config and the split of a dataset, or of a folder that is laid out as one."""

import posixpath
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lm_assets.data.readers import splits
from lm_assets.data.readers.file_types import DOCUMENTS, TEXTS, TYPES_READ, file_kind, is_picture
from lm_assets.data.readers.listing import Listing
from lm_assets.data.readers.splits import Layout, UnreadableDataset, listed
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Source
from lm_assets.store.hashing import hash_value
from lm_assets.store.store import Store

TRAINING = "data.sources"
_READERS = ("json", "parquet", "arrow", "csv", "text", "imagefolder")
_UNITS = {"line": "line", "paragraph": "paragraph", "document": "file"}
# A card's reader options that need no action, since our readers detect these values.
_DETECTED = {
    "sep": (",", ";", "\t", "|"),
    "delimiter": (",", ";", "\t", "|"),
    "field": ("data", "records", "rows", "examples", "items", "train"),
    "header": ("0",),
}
_HARMLESS = ("chunksize", "batch_size", "block_size", "keep_default_na", "na_filter")


def keep_train_split(listing: Listing, store: Store) -> None:
    """Leaves out a folder's held-out splits. Without a card, a file that is in no split stays."""
    with_card: list[str] = []
    for folder in sorted({folder for card in splits.CARDS for folder in listing.folders_with(card)}):
        if not folder.startswith(tuple(with_card)) and _follow_card(listing, folder, store):
            with_card.append(folder)
    kinds = {name: file_kind(name)[0] for name in listing.kept if not name.startswith(tuple(with_card))}
    names = [name for name in kinds if kinds[name] not in DOCUMENTS]
    if not splits.may_be_split(names):
        return
    for folder, by_split in _cached(store, [listing.label], splits.splits_by_name, names).items():
        named = {name for files in by_split.values() for name in files}
        rest = [
            name for name in names if name not in named and (folder == "." or name.startswith(f"{folder}/"))
        ]
        if len(rest) > len(named) and {kinds[name] for name in named} <= TEXTS:
            continue  # Among many texts, a few titles hold such a word by chance.
        for split, files in by_split.items():
            listing.leave_out(set(files) - set(by_split["train"]), f"the {split} split")


def keep_saved_train_split(listing: Listing, is_folder: bool, training: bool) -> None:
    for folder in listing.folders_with("dataset_dict.json"):
        if len(saved := listing.saved_splits(folder)) < 2:
            continue
        if not training or "train" not in saved:
            place = posixpath.join(listing.label, folder) if is_folder else folder
            raise UserError(f"{place} holds the splits {listed(saved)}; name one, as in `{place}{saved[0]}`.")
        for split in set(saved) - {"train"}:
            listing.leave_out(
                [n for n in listing.names if n.startswith(f"{folder}{split}/")], f"the {split} split"
            )


def _follow_card(listing: Listing, folder: str, store: Store) -> bool:
    inside = [name for name in listing.kept if name.startswith(folder)]
    if not inside or not splits.has_configs(listing.cards(folder)):
        return False
    try:
        layout = folder_layout(listing, folder, None, store)
    except UnreadableDataset as fault:  # The card may name files that were not downloaded.
        listing.remarks |= dict.fromkeys(inside, f"chosen by name and not by the card, since {fault}")
        return False
    if len(layout["splits"]) > 1 and "train" not in layout["splits"]:
        raise _no_split(_place(listing, folder), layout, "train")
    _keep(listing, folder, layout, ["train"] if "train" in layout["splits"] else list(layout["splits"]))
    return True


def folder_layout(listing: Listing, folder: str, config: str | None, store: Store) -> Layout:
    label, reader = _place(listing, folder), "arrow"
    if folder in listing.folders_with("dataset_dict.json"):
        saved = {split: listing.saved_files(f"{folder}{split}/") for split in listing.saved_splits(folder)}
    elif folder in listing.folders_with("state.json", "dataset_info.json"):
        saved = {"train": listing.saved_files(folder)}
    else:
        names = [
            n.removeprefix(folder) for n in listing.names if n.startswith(folder) and not n.endswith("/")
        ]
        # `datasets` parses this one, which says nothing about files.
        names = [name for name in names if name != "dataset_infos.json"]
        return _cached(
            store, [label, config], splits.folder_layout, label, names, listing.cards(folder), config
        )
    if config not in (None, "default"):
        raise UserError(f"`{label}` was saved by `datasets`, and has no configs; remove `config`.")
    return {"config": "default", "configs": [], "splits": saved, "reader": reader, "options": {}}


def keep_named_split(listing: Listing, layout: Layout, source: Source, key: str) -> Source:
    """Keeps only the chosen split of a `dataset`. Returns the source with its card's reader options."""
    chosen = _chosen(listing.label, layout, source.split, key)
    names = list(dict.fromkeys(name for split in chosen for name in layout["splits"][split]))
    if layout["reader"] == "imagefolder":  # Its rows are in its metadata files, which name the pictures.
        names = [name for name in names if not is_picture(name)] or names
        listing.leave_out_pictures()
    if outside := set(names) - set(listing.names):
        raise UserError(f"`{listing.label}` names {min(outside)}, which is hidden or outside it; use `path`.")
    options = {
        k: v for k, v in layout["options"].items() if k not in _HARMLESS and v not in _DETECTED.get(k, ())
    }
    encoding, unit = options.pop("encoding", None), _UNITS[options.pop("sample_by", "line")]
    unread = [name for name in names if file_kind(name)[0] in {None, *DOCUMENTS}]
    if unread or options or layout["reader"] not in _READERS:
        problem = f"holds {listed(unread or names, 3)}, and the types read are {TYPES_READ}"
        if options and not unread:
            problem = f"has a card that sets `{min(options)}`, which is not applied"
        raise UserError(
            f"`{listing.label}` {problem}. Name files with `path`, "
            "or save the rows with `load_dataset(...).to_parquet(FILE)` and name that."
        )
    listing.names = list(dict.fromkeys([*names, *listing.names]))
    _keep(listing, "", layout, chosen)
    if layout["reader"] == "text" and not source.records:
        source = replace(source, records=unit)  # type: ignore[arg-type]
    return replace(source, encoding=source.encoding or encoding)


def _chosen(label: str, layout: Layout, written: str | None, key: str) -> list[str]:
    present = list(layout["splits"])
    if written == "all":
        return present
    if written:
        chosen = [split.strip() for split in written.split("+")]
    elif key == TRAINING:
        chosen = ["train"]
    elif len(present) == 1:
        chosen = present
    else:
        usual = ["validation", "test"] if key == "data.validation" else ["test", "validation"]
        available = [split for split in usual if split in present] or usual
        chosen = available if key == "data.exclude" else available[:1]
    if missing := [split for split in chosen if split not in present]:
        raise _no_split(label, layout, missing[0])
    return chosen


def _no_split(label: str, layout: Layout, split: str) -> UserError:
    return UserError(
        f"`{label}` has no split `{split}`; name one of {listed(layout['splits'])}, "
        f"as in `{{dataset: {label}, split: {next(iter(layout['splits']))}}}`."
    )


def _keep(listing: Listing, folder: str, layout: Layout, chosen: list[str]) -> None:
    wanted = {folder + name for split in chosen for name in layout["splits"][split]}
    for split, names in layout["splits"].items():
        listing.leave_out({folder + name for name in names} - wanted, f"the {split} split")
    reason = "in no split"
    if others := [config for config in layout["configs"] if config != layout["config"]]:
        reason = f"not in the config `{layout['config']}`; the others are {listed(others, 5)}"
    listing.leave_out(
        [name for name in listing.names if name.startswith(folder) and name not in wanted], reason
    )


def _place(listing: Listing, folder: str) -> str:
    return posixpath.join(listing.label, folder).rstrip("/")


def _cached(store: Store, subject: list[Any], compute: Callable[..., Any], *arguments: Any) -> Any:
    """Caches a call's result in the store, so that `datasets` is not imported while a folder is unchanged."""
    key, inputs = f"layouts/{hash_value(subject)}", hash_value(arguments)
    if (note := store.note(key)) and note.get("asked") == inputs:
        return note["answer"]
    answer = compute(*arguments)
    if store.root.exists():  # A plan of a new project leaves no trace.
        store.set_note(key, {"asked": inputs, "answer": answer})
    return answer
