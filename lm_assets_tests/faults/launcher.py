"""Forks `dagster asset materialize` from a process that has done the imports, and has a warm template.

Each line of input is a command's folder and arguments. The answers are its pid, and then its exit status.
"""

import gc
import json
import os
import runpy
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from lm_assets import bare_command
from lm_assets.backends.local import LocalBackend
from lm_assets.store.store import Store

_IMPORTED = Path("imported.json").absolute()


def _become_command(folder, arguments):
    os.setsid()
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), log, log]):
        os.dup2(descriptor, standard)
    sys.argv = arguments
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    finally:
        _IMPORTED.write_text(json.dumps([*sys.modules]))


def _import_what_it_did():
    """Much is imported only where it is used. The definitions are read from each command's own folder."""
    for name in json.loads(_IMPORTED.read_text()):
        if name not in sys.modules and name != "lm_assets.definitions":
            with suppress(ImportError):
                import_module(name)
    gc.freeze()


def main():
    bare_command.apply(["dagster", "asset", "materialize"], os.environ)
    import_module("dagster._cli")
    import_module("lm_assets.defs.project")
    LocalBackend(Store(Path.cwd())).warm_up(1)
    for line in sys.stdin:
        if not (pid := os.fork()):
            return _become_command(*json.loads(line))
        print(pid, flush=True)
        if not (status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])):
            _import_what_it_did()
        print(status, flush=True)


if __name__ == "__main__":
    main()
