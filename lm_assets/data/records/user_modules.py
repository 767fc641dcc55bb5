"""Finds the project's own modules that a user's file imports, by reading the files and running none."""

import ast
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from lm_assets.errors import UserError, first_line

# No Python source may hold this character, so it tells a program of several files from a single file's text.
_SEVERAL_FILES = "\0"
_NEVER_THE_PROJECTS = sys.stdlib_module_names | {"lm_assets"}


class SourceModule(NamedTuple):
    file: str
    """Its path from the project's folder."""
    source: str
    is_package: bool


@dataclass
class Program:
    """The file that a recipe names, with all of the project's modules that it needs."""

    source: str
    modules: dict[str, SourceModule] = field(default_factory=dict)
    """By the dotted names that they are imported under."""
    package: str = ""
    """The package that the file's relative imports start from, if it has any."""

    @classmethod
    def read(cls, key: str, project: Path, file: str) -> "Program":
        path = Path(os.path.normpath(project / file))
        program = cls(_read(key, path, file))
        if any(name.startswith(".") for name in _imports(program.source).names):
            inside = path.is_relative_to(project)
            program.package = ".".join(path.parent.relative_to(project).parts) if inside else ""
        search = _Search(key, project, path, [path.parent, project, project / "src"], program.modules)
        search.follow(path, program.source, program.package)
        return program

    def as_text(self) -> str:
        """A file that imports none of the project's modules is its own text."""
        if not self.modules:
            return self.source
        return _SEVERAL_FILES + json.dumps([self.source, self.modules, self.package], sort_keys=True)

    @classmethod
    def from_text(cls, text: str) -> "Program":
        if not text.startswith(_SEVERAL_FILES):
            return cls(text)
        source, modules, package = json.loads(text.removeprefix(_SEVERAL_FILES))
        return cls(source, {name: SourceModule(*module) for name, module in modules.items()}, package)


@dataclass
class _Search:
    key: str
    project: Path
    main: Path
    folders: list[Path]
    """Where a top-level name is looked for, in order."""
    modules: dict[str, SourceModule]

    def follow(self, path: Path, source: str, package: str) -> None:
        """Adds what one file imports, and what those files import."""
        imports = _imports(source)
        for added in imports.folders:
            places = (Path(os.path.normpath(start / added)) for start in (path.parent, self.project))
            self.folders += [place for place in places if place.is_relative_to(self.project)]
        for written in imports.names:
            level = len(written) - len(name := written.lstrip("."))
            parents = package.split(".") if package else []
            parts = [*(parents[: max(len(parents) - level + 1, 0)] if level else ()), *name.split(".")]
            # A file that imports its own name means the installed package.
            chain = self._locate([*filter(None, parts)], path if path == self.main else None)
            for depth, place in enumerate(chain, 1):
                self._add(".".join(parts[:depth]), place)

    def _locate(self, parts: list[str], skipped: Path | None) -> list[Path]:
        """The file of each package on the way to a module, and of the module. A plain folder has none."""
        for folder in self.folders if parts and parts[0] not in _NEVER_THE_PROJECTS else ():
            chain: list[Path] = []
            for part in parts:
                files = (folder / part / "__init__.py", folder / f"{part}.py")
                place = next((file for file in files if file.is_file() and file != skipped), folder / part)
                if place not in files and not place.is_dir():
                    break
                chain.append(place)
                if place == files[1]:
                    break
                folder = folder / part
            # A folder of data or logs that has a library's name is not that library.
            if any(place.is_file() for place in chain):
                return chain
        return []

    def _add(self, name: str, place: Path) -> None:
        if name in self.modules:
            return
        file = Path(os.path.relpath(place, self.project)).as_posix()
        source = _read(self.key, place, file) if place.is_file() else ""
        is_package = place.is_dir() or place.name == "__init__.py"
        self.modules[name] = SourceModule(file, source, is_package)
        self.follow(place, source, name if is_package else name.rpartition(".")[0])


def _read(key: str, path: Path, file: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        fix = "save it as UTF-8" if isinstance(error, UnicodeError) else "mend the path"
        raise UserError(f"{key}: `{file}` cannot be read ({first_line(error)}); {fix}.") from None


class _Imports(NamedTuple):
    names: list[str]
    """Each dotted name that may be a module. A relative one starts with its dots."""
    folders: list[Path]
    """Those that the source adds to `sys.path`."""


@lru_cache(maxsize=256)
def _imports(source: str) -> _Imports:
    imports = _Imports([], [])
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):  # Loading it reports the error, with its line.
        return imports
    for node in nodes:
        if isinstance(node, ast.Import):
            imports.names.extend(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            imports.names.extend(start + alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and node.args:
            called = ast.unparse(node.func)
            if called.rpartition(".")[2] in ("import_module", "__import__"):
                imports.names.extend(_strings(node.args[0]))
            elif called in ("sys.path.insert", "sys.path.append"):
                imports.folders.append(Path(*_strings(node.args[-1])))
    return imports


def _strings(node: ast.AST) -> Iterator[str]:
    """The string constants in an expression, from left to right."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from _strings(child)
