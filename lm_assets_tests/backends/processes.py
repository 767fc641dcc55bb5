"""Finds the templates and the workers that a process has started."""

from contextlib import suppress

import psutil


def _running(processes, module):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # A zombie is one too.
            found += [process] if module in process.cmdline() else []
    return found


def templates_of(parent=None):
    return _running((parent or psutil.Process()).children(), "lm_assets.worker.template")


def workers_of(parent=None):
    """A fork has its template's command line."""
    forks = [fork for template in templates_of(parent) for fork in template.children()]
    new = _running((parent or psutil.Process()).children(), "lm_assets.worker.main")
    return _running(forks, "lm_assets.worker.template") + new
