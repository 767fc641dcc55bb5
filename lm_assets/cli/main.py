"""The `lm-assets` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import io
import os
import sys
from importlib import import_module

from lm_assets.bare_command import STOPPED, collect_garbage_rarely
from lm_assets.cli.arguments import COMMANDS
from lm_assets.cli.terminal import warn
from lm_assets.errors import UserError


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="lm-assets",
        description="A build system for language models. Run it in a project folder.",
        epilog="To train: lm-assets build, or dagster asset materialize --select lora_adapter",
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_arguments, purpose) in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if add_arguments:
            add_arguments(command)
    return top


def main(argv: list[str] | None = None) -> int:
    arguments = vars(parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    name = arguments.pop("command")
    builds = name in ("build", "resume")
    if builds and argv is None:  # A caller that gives the arguments owns the process.
        collect_garbage_rarely()
    try:
        import_module(f"lm_assets.cli.{name}").run(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        warn(_explained(error))
        return 1
    except KeyboardInterrupt:
        if builds:
            warn(STOPPED)
        return 130
    return 0


def _explained(error: Exception) -> str:
    """Python reports a full disk as a missing file, when it looks for a temporary folder."""
    if isinstance(error, FileNotFoundError) and "No usable temporary directory" in str(error):
        return f"The disk is full or read-only: {error.strerror}. Free some space, or set TMPDIR to another."
    return str(error)
