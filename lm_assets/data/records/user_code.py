"""Reads and loads the user's functions, which a recipe names as `file.py:function`."""

import builtins
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from lm_assets.data.records.user_modules import Program, SourceModule
from lm_assets.errors import UserError, first_line
from lm_assets.importing import IMPORT_LOCK
from lm_assets.store.hashing import hash_value

_MAIN = "__recipe_file__"
_FRAMES_SHOWN = 20


def read_code(key: str, project: Path, name: str) -> str:
    """A function's file and the project's modules that it imports, as one text to hash, store and send."""
    return Program.read(key, project, name.rpartition(":")[0]).as_text()


@lru_cache(maxsize=32)
def load_function(key: str, name: str, code: str) -> Callable[..., Any]:
    """Runs `code`, as `read_code` gave it, and returns the function. No file of the project is read."""
    file, _, function = name.rpartition(":")
    try:
        module = importlib.import_module(f"{_Importer.of(file, code).package}.{_MAIN}")
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"{key}: {file} fails on import: {cause}\n{user_traceback(error)}") from None
    if not callable(getattr(module, function, None)):
        kind, test = (
            ("class", inspect.isclass) if key.endswith("environment") else ("function", inspect.isfunction)
        )
        defined = [name for name, value in vars(module).items() if test(value)]
        raise UserError(f"{key}: {file} has no {kind} `{function}`; it has {', '.join(defined) or 'none'}.")
    return getattr(module, function)


def user_traceback(error: BaseException) -> str:
    """The traceback from the first line of the user's code, with the lines as they were when they ran."""
    frames: list[traceback.FrameSummary] = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        file, loader, line = frame.f_code.co_filename, frame.f_globals.get("__loader__"), None
        if isinstance(loader, _Importer):
            lines = loader.get_source(frame.f_globals["__name__"]).split("\n")
            line = "".join(lines[number - 1 : number]) if file == frame.f_globals["__file__"] else ""
        if line is not None or (frames and file != __file__ and "importlib" not in file):
            frames.append(traceback.FrameSummary(file, number, frame.f_code.co_name, line=line))
    heading = ["Traceback (most recent call last):\n"] if frames else []
    shown = traceback.StackSummary.from_list(frames[-_FRAMES_SHOWN:]).format()
    return "".join([*heading, *shown, *traceback.format_exception_only(error)]).rstrip()


class _Importer:
    """Imports one program's modules from memory, into a package that no other version of them shares."""

    def __init__(self, package: str, file: str, program: Program) -> None:
        self.package, self._program = package, program
        self._modules = {f"{package}.{name}": module for name, module in program.modules.items()}
        self._modules[package] = SourceModule("", "", is_package=True)
        self._modules[f"{package}.{_MAIN}"] = SourceModule(file, program.source, is_package=False)
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=lambda name: getattr(importlib, name)
        )

    @staticmethod
    @cache
    def of(file: str, code: str) -> "_Importer":
        importer = _Importer(f"_lm_assets_user_{hash_value([file, code])}", file, Program.from_text(code))
        sys.meta_path.insert(0, importer)
        return importer

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        return ModuleSpec(name, self, is_package=self._modules[name].is_package)  # type: ignore[arg-type]

    def get_source(self, name: str) -> str:
        return self._modules[name].source

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's usual module will do."""

    def exec_module(self, module: ModuleType) -> None:
        file, source, _ = self._modules[module.__name__]
        vars(module).update(__builtins__=vars(builtins) | {"__import__": self._import})
        if file:  # `inspect.getmodule`, which libraries call, fails while any module's `__file__` is empty.
            module.__file__ = file
        if module.__name__.endswith(_MAIN) and self._program.package:
            module.__package__, module.__spec__ = f"{self.package}.{self._program.package}", None
        exec(compile(source, file, "exec"), vars(module))

    def _full_name(self, name: str) -> str:
        return f"{self.package}.{name}" if name.partition(".")[0] in self._program.modules else name

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """Takes the place of `__import__` in the user's modules."""
        if level:
            return builtins.__import__(name, globals, locals, fromlist, level)
        if self._full_name(name) == name:
            with IMPORT_LOCK:
                module = builtins.__import__(name, globals, locals, fromlist)
            return self._importlib if module is importlib else module
        module = builtins.__import__(self._full_name(name), globals, locals, fromlist)
        return module if fromlist else sys.modules[self._full_name(name.partition(".")[0])]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        if self._full_name(name) == name and not name.startswith("."):
            with IMPORT_LOCK:
                return importlib.import_module(name)
        return importlib.import_module(self._full_name(name), package and self._full_name(package))
