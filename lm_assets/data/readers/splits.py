"""Asks `datasets` which files make up each config and split. It is slow to import, so that is deferred."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

from lm_assets.errors import UserError, first_line
from lm_assets.importing import IMPORT_LOCK

CARDS = ("README.md", ".huggingface.yaml")
# A superset of the names that `datasets` takes for splits, so that other folders are spared its import.
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(validation|valid|dev|val|test|testing|eval|evaluation)(?![a-z])")
_SHARD = re.compile(r"data/(?!train-).*-\d{5}-of-\d{5}")
_NOT_OPTIONS = ("name", "version", "description", "data_dir", "data_files", "features")


class Layout(TypedDict):
    """One config of a dataset."""

    config: str
    configs: list[str]
    splits: dict[str, list[str]]
    reader: str
    options: dict[str, Any]
    """The reader options that its card sets."""


class UnreadableDataset(UserError):
    """`datasets` cannot open a folder or a Hub dataset."""


def named_held_out(name: str) -> bool:
    return _HELD_OUT.search(name) is not None


def may_be_split(names: list[str]) -> bool:
    return any(map(_TRAIN.search, names)) and any(named_held_out(n) or _SHARD.search(n) for n in names)


def has_configs(cards: dict[str, str]) -> bool:
    front = re.match(r"\s*---(.*?)[\r\n]---", cards.get(CARDS[0], ""), re.S)
    return (
        re.search(r"(?m)^configs\s*:", f"{front[1] if front else ''}\n{cards.get(CARDS[1], '')}") is not None
    )


def splits_by_name(names: list[str]) -> dict[str, dict[str, list[str]]]:
    """The splits of each folder that has a train split and another, by the names of what it holds."""
    with IMPORT_LOCK:
        from datasets.data_files import get_data_patterns, resolve_pattern

    below: dict[PurePosixPath, list[str]] = {}
    for path in map(PurePosixPath, names):
        for folder in path.parents:
            below.setdefault(folder, []).append(str(path.relative_to(folder)))
    by_folder = {}
    with _skeleton(names, {}) as root:
        for folder in (folder for folder, inner in below.items() if may_be_split(inner)):
            base, splits = str(root / folder), dict[str, list[str]]()
            with suppress(FileNotFoundError, ValueError):  # Its rules find no file, or no valid name.
                for split, patterns in get_data_patterns(base).items():
                    for pattern in patterns:
                        with suppress(FileNotFoundError):
                            files = _relative(resolve_pattern(pattern, base), f"{root}/")
                            splits.setdefault(str(split), []).extend(files)
            if "train" in splits and len(splits) > 1:
                by_folder[str(folder)] = splits
    return by_folder


def folder_layout(label: str, names: list[str], cards: dict[str, str], config: str | None) -> Layout:
    with _skeleton(names, cards) as root:
        return _layout(label, str(root), None, f"{root}/", config)


def hub_layout(repo: str, commit: str, config: str | None) -> Layout:
    address = f"hf://datasets/{repo}"
    return _layout(repo, address, commit, f"{address}@{commit}/", config)


def _layout(label: str, path: str, commit: str | None, base: str, config: str | None) -> Layout:
    with IMPORT_LOCK:
        import datasets

    try:
        with _empty_cache() as cache:
            try:
                builder = datasets.load_dataset_builder(path, config, revision=commit, cache_dir=cache)
            except ValueError as error:
                if not re.match("Config name is missing|BuilderConfig .* not found", str(error)):
                    raise
                configs = datasets.get_dataset_config_names(path, revision=commit)
                problem = f"has no config `{config}`" if config else "has no default config"
                raise UserError(
                    f"`{label}` {problem}; name one of {listed(configs)}, "
                    f"as in `{{dataset: {label}, config: {configs[0]}}}`."
                ) from None
    except UserError:
        raise
    except Exception as error:
        cause = first_line(error).replace(base.rstrip("/"), label)
        raise UnreadableDataset(f"`{label}` cannot be opened by `datasets` ({cause})") from None
    usual = vars(type(builder.config)())
    options = {k: v for k, v in vars(builder.config).items() if k not in _NOT_OPTIONS and v != usual.get(k)}
    return {
        "config": builder.config.name,
        "configs": list(builder.builder_configs),
        "splits": {str(split): _relative(files, base) for split, files in builder.config.data_files.items()},
        "reader": builder.name,
        "options": {key: value if isinstance(value, str) else repr(value) for key, value in options.items()},
    }


def listed(names: Iterable[str], most: int = 20) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _relative(files: Iterable[str], base: str) -> list[str]:
    return [str(PurePosixPath(file.removeprefix(base))) for file in files]


@contextmanager
def _empty_cache() -> Iterator[str]:
    """Gives an empty cache, so that no stale copy is used, and turns off the report to a download counter."""
    with IMPORT_LOCK:
        from datasets import config

    counting, config.HF_UPDATE_DOWNLOAD_COUNTS = config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        with tempfile.TemporaryDirectory() as cache:
            yield cache
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS = counting


@contextmanager
def _skeleton(names: list[str], cards: dict[str, str]) -> Iterator[Path]:
    """Creates empty files with these names, so that `datasets` can apply its rules to any listing."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "dataset").resolve()
        root.mkdir()
        for name, text in (dict.fromkeys(names, "") | cards).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, "utf-8")
        yield root
