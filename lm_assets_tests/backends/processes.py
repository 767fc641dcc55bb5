"""Finds the templates and the workers that a process has started."""

import psutil

from lm_assets_tests.faults import gone


def _running(processes, module):
    return [process for process in processes if not gone(process) and module in process.cmdline()]


def templates_of(parent=None):
    return _running((parent or psutil.Process()).children(), "lm_assets.worker.template")


def workers_of(parent=None):
    """A fork has its template's command line."""
    forks = [fork for template in templates_of(parent) for fork in template.children()]
    new = _running((parent or psutil.Process()).children(), "lm_assets.worker.main")
    return _running(forks, "lm_assets.worker.template") + new
