"""The `lm-assets` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import io
import os
import sys
from importlib import import_module
from pathlib import Path

from lm_assets.bare_command import STOPPED
from lm_assets.errors import UserError
from lm_assets.progress import printable

EXAMPLES = Path(__file__).parent.parent / "examples"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="lm-assets",
        description="A build system for language models. Run it in a project folder.",
        epilog="To train: dagster asset materialize --select lora_adapter",
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    init = command("init", "Make a working project folder. Files that exist are left alone.")
    init.add_argument("folder", nargs="?", default=".", type=Path, help="default: this one")
    examples = sorted(path.stem for path in EXAMPLES.glob("*.yaml"))
    start = init.add_mutually_exclusive_group()
    start.add_argument(
        "--example", choices=examples, type=str.lower, help="start from a small recipe for this method"
    )
    start.add_argument(
        "--from", dest="config", metavar="FILE", type=Path, help="convert an axolotl or LLaMA-Factory config"
    )
    build = command("build", "Build what is missing or outdated upstream, and then the asset.")
    build.add_argument("asset", nargs="?", metavar="ASSET", help="default: the trained one")
    build.add_argument("--recipe", type=_recipe_name, metavar="NAME", help="or a sweep; default: default")
    build.add_argument("--json", action="store_true", help="end with the result's path and fingerprint")
    status = command("status", "Say what is built, stale, running or stopped, and list the tags.")
    status.add_argument("--json", action="store_true", help="print JSON")
    tag = command("tag", "Give a model a name and a stable path. With no arguments, list the tags.")
    actions = tag.add_mutually_exclusive_group()
    actions.add_argument(
        "ref", nargs="?", type=_recipe_name, metavar="REF", help="a recipe, a tag or a fingerprint's start"
    )
    tag.add_argument("name", nargs="?", metavar="NAME", help="the tag, which is made or moved")
    actions.add_argument("--rollback", metavar="NAME", help="move this tag back to its previous model")
    actions.add_argument("--history", metavar="NAME", help="list this tag's moves")
    actions.add_argument("--remove", metavar="NAME", help="remove this tag")
    tag.add_argument("--json", action="store_true", help="print a JSON list")
    plan = command("plan", "Say what a build would do, and why. Nothing is built.")
    inspect = command("inspect", "Show what is trained on. The data stages are built if needed.")
    chat = command("chat", "Talk to a trained model. Answers are greedy, so they repeat exactly.")
    compare = command(
        "compare", "Show the settings and scores in which models differ, and plot their losses."
    )
    answers = command("answers", "Show an evaluated model's worst answers, and those that got worse.")
    answers.add_argument(
        "ref", nargs="?", default="default", type=_recipe_name, help="a recipe, a tag or a fingerprint"
    )
    answers.add_argument("--against", type=_recipe_name, metavar="REF", help="default: the model's base")
    answers.add_argument("--limit", type=_count, default=5, metavar="N", help="of each kind; default: 5")
    trace = command("trace", "Go from a model back to its files and rows, or from a file to its models.")
    command("verify", "Read the whole store back, and name what is damaged. The next build replaces it.")
    gc = command("gc", "List what no output, tag or unfinished run needs. With --delete, remove it.")
    for reader in (plan, inspect, chat):
        reader.add_argument(
            "recipe",
            nargs="?",
            default="default",
            type=_recipe_name,
            help="or a tag or fingerprint; default: default",
        )
    for varied in (build, plan, inspect):
        varied.add_argument(
            "--set", action="append", default=[], dest="settings", metavar="KEY=VALUE", help="make a variant"
        )
    plan.add_argument("--json", action="store_true", help="print JSON")
    plan.add_argument("--asset", metavar="NAME", help="plan this asset; default: the trained one")
    plan.add_argument("--estimate", action="store_true", help="show only the tokens, steps, memory and time")
    inspect.add_argument("--json", action="store_true", help="print every entry, as JSON lines")
    inspect.add_argument("--removed", action="store_true", help="show the rows left out, with reasons")
    inspect.add_argument("--limit", type=_count, metavar="N", help="show only the first N")
    chat.add_argument("--prompt", metavar="TEXT", help="answer this, and end")
    chat.add_argument("--system", metavar="TEXT", help="a system message")
    chat.add_argument("--base", action="store_true", help="also show the untrained model's answer")
    chat.add_argument(
        "--max-tokens", type=_count, default=256, metavar="N", help="in an answer; default: 256"
    )
    compare.add_argument(
        "recipes",
        nargs="*",
        type=_recipe_name,
        metavar="ref",
        help="a recipe, a tag, a fingerprint or a sweep; default: all that are built",
    )
    compare.add_argument(
        "--plot", type=Path, default="outputs/compare.png", metavar="FILE", help="default: %(default)s"
    )
    trace.add_argument(
        "subject", help="a recipe, a tag, an output folder, a model's fingerprint, or a source file"
    )
    for lister in (compare, answers, trace):
        lister.add_argument("--json", action="store_true", help="print a JSON list")
    gc.add_argument("--delete", action="store_true", help="remove what is listed")
    gc.add_argument(
        "--abandon", action="append", default=[], metavar="RUN", help="let this unfinished run or variant go"
    )
    gc.add_argument(
        "--abandon-after", type=_count, metavar="DAYS", help="let unfinished runs go that are this old"
    )
    serve = command("serve", "Answer OpenAI's chat completions. The model changes when its tag moves.")
    predict = command("predict", "Write each row of a file with the model's answer. A stopped run resumes.")
    for user in (serve, predict):
        user.add_argument("ref", type=_recipe_name, help="a recipe, a tag, or the start of a fingerprint")
        user.add_argument(
            "--parallel", type=_positive, default=8, metavar="N", help="answers written at once; default: 8"
        )
    serve.add_argument("--port", type=_count, default=8000, metavar="N", help="default: 8000; 0 for any")
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs LM_ASSETS_API_KEY")
    serve.add_argument(
        "--queue", type=_count, default=64, metavar="N", help="requests that wait; default: 64"
    )
    predict.add_argument("file", type=Path, help="prompts, or rows whose answers are held back")
    predict.add_argument("--output", type=Path, required=True, metavar="OUT.jsonl")
    predict.add_argument("--overwrite", action="store_true", help="replace another file of that name")
    predict.add_argument("--allow-bad-rows", action="store_true", help="give them no prediction, and go on")
    predict.add_argument("--system", metavar="TEXT", help="for rows that have no system message")
    predict.add_argument(
        "--max-tokens", type=_positive, default=512, metavar="N", help="in an answer; default: 512"
    )
    predict.add_argument(
        "--columns", action="append", default=[], metavar="ROLE=FIELD", help="as in prompt=ticket"
    )
    for key in ("format", "encoding", "sheet"):
        predict.add_argument(f"--{key}", metavar="NAME", help=f"as a source's `{key}`")
    predict.add_argument("--records", choices=("file", "paragraph", "line"), help="one prompt of a text")
    return top


def _recipe_name(written: str) -> str:
    path = Path(written)
    return path.stem if path.suffix.lower() in (".yaml", ".yml") else path.name


def _count(written: str) -> int:
    if not written.isdecimal():
        raise argparse.ArgumentTypeError(f"{written!r} is not a whole number")
    return int(written)


def _positive(written: str) -> int:
    if not (count := _count(written)):
        raise argparse.ArgumentTypeError("must be at least 1")
    return count


def main(argv: list[str] | None = None) -> int:
    arguments = vars(parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    name = arguments.pop("command")
    try:
        if name in ("plan", "inspect"):
            from lm_assets.cli.recipe_choice import chosen_recipe

            arguments["recipe"] = chosen_recipe(arguments["recipe"], arguments.pop("settings"))
        import_module(f"lm_assets.cli.{name}").run(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(printable(str(error)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if name == "build":
            print(STOPPED, file=sys.stderr)
        return 130
    return 0
