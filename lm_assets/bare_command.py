"""Defaults for `dagster asset ...`, which reads no project file. A .pth file calls this as it starts."""

import atexit
import gc
import sys
import warnings
from collections.abc import MutableMapping
from typing import Any

STOPPED = "Stopped. The same command carries on."
_MODULE = "lm_assets.definitions"
_LOCATION_FLAGS = ("-m", "-f", "--module-name", "--python-file", "--package-name", "--autoload")
_LOCATION_VARIABLES = ("MODULE_NAME", "PYTHON_FILE", "PACKAGE_NAME")


def apply(argv: list[str], environment: MutableMapping[str, str]) -> None:
    located = any(word.startswith(_LOCATION_FLAGS) for word in argv[2:]) or any(
        name.startswith("DAGSTER_") and name.endswith(_LOCATION_VARIABLES) for name in environment
    )
    if not located:
        for command in ("MATERIALIZE", "LIST"):
            environment[f"DAGSTER_CLI_ASSET_{command}_MODULE_NAME"] = _MODULE
    ours = not located or any(word.endswith(_MODULE) for word in argv)
    if ours:
        warnings.filterwarnings("ignore", "Function `asset_materialize_command` is superseded")
        sys.excepthook = _plain_interrupt
        collect_garbage_rarely()
    if ours and not any(word.startswith(("-c", "--config")) for word in argv[2:]):
        # Only run config can choose a logger, and Dagster's own prints a traceback for a typo.
        environment.setdefault("DAGSTER_CLI_ASSET_MATERIALIZE_CONFIG_JSON", '{"loggers": {"console": {}}}')


def collect_garbage_rarely() -> None:
    """A build's imports leave little garbage, and searching for it would take a fifth of the build's start.

    The search as Python exits is left out too.
    """
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


def _plain_interrupt(kind: type[BaseException], *error: Any) -> None:
    """For Ctrl-C in the seconds that Dagster takes to load."""
    if issubclass(kind, KeyboardInterrupt):
        print(STOPPED, file=sys.stderr)
    else:
        sys.__excepthook__(kind, *error)
