"""Reads one YAML file of a project, in canonical spelling."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError

from lm_assets.errors import UserError, first_line
from lm_assets.migrations.recipe_keys import current_keys
from lm_assets.recipe import sweeps
from lm_assets.recipe.schema import Recipe, Section
from lm_assets.recipe.spelling import KeyFault, each, tidy
from lm_assets.recipe.urls import scrubbed
from lm_assets.recipe.yaml_text import NOT_YAML, load_yaml

MAX_RECIPE_BYTES = 1_000_000


def read_file(path: Path, label: str, section: type[Section] = Recipe) -> dict[str, Any]:
    with _reading(path, label) as content:
        return deepcopy(_parse(content, label, section))  # type: ignore[arg-type]


def read_foreign(path: Path, label: str) -> tuple[Any, list[str]]:
    """Another program's YAML or JSON, and the keys that it gives twice. As in PyYAML, the last one holds."""
    repeated = []

    class LastHolds(SafeConstructor):
        def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, value: Any) -> bool:
            if key in mapping:
                repeated.append(str(key))
            return True

    with _reading(path, label) as content:
        with suppress(ValueError):  # JSON may hold tabs and surrogate pairs, which YAML may not.
            return json.loads(content), []
        return load_yaml(content, LastHolds), repeated


@contextmanager
def _reading(path: Path, label: str) -> Iterator[bytes]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise UserError(f"{label}: is over {MAX_RECIPE_BYTES:,} bytes, too large for a recipe.")
        yield path.read_bytes()
    except KeyFault as fault:
        raise UserError("\n".join(": ".join(filter(None, [label, *each])) for each in fault.faults)) from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{label}{line}: not valid YAML ({scrubbed(str(error.problem))}). Indent with spaces, give each "
            "key once, and quote a value that starts with * or holds a colon."
        ) from None
    except NOT_YAML as error:
        cause = scrubbed(first_line(error))
        raise UserError(f"{label}: not valid YAML ({cause}). Save it as UTF-8 text.") from None
    except OSError as error:
        raise UserError(f"{label}: cannot be read ({error.strerror}).") from None


@lru_cache(maxsize=1024)
def _parse(content: bytes, label: str, section: type[Section]) -> dict[str, Any]:
    written = current_keys(load_yaml(content) or {}, label)
    sweep = written.get("sweep") if isinstance(written, dict) and section is Recipe else None
    if isinstance(sweep, dict):  # Its unknown keys are named along with the others.
        axes = [sweeps.axes({key: values}) for key, values in sweep.items()]
        each([partial(tidy, section, written), *(partial(list, axis) for axis in axes)])
    values = tidy(section, written)
    if sweep := values.pop("sweep", None):
        values["sweep"] = dict(sweeps.axes(sweep))
    return values
