"""What the commands print. A user's text goes through `say` or `warn`, which escape control characters."""

import json
import logging
import os
import sys
from typing import Any

from lm_assets.progress import printable


def say(text: str) -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def quieten_libraries() -> None:
    """For a command that loads a model in its process. Call it before transformers is imported."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for library in ("bitsandbytes", "kernels"):  # They warn that they may not fetch a kernel from the Hub.
        logging.getLogger(library).setLevel(logging.ERROR)
