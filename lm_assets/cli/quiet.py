"""For the commands that load a model in their own process."""

import logging
import os


def quieten_libraries() -> None:
    """Call it before transformers is imported."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for library in ("bitsandbytes", "kernels"):  # They warn that they may not fetch a kernel from the Hub.
        logging.getLogger(library).setLevel(logging.ERROR)
