"""Each command's arguments. Nothing heavy is imported here, so that `--help` is instant."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
_REF = "a recipe, a tag, or the start of a fingerprint"
_REFS = "a recipe, a tag, a fingerprint or a sweep; default: all that are built"


def _init(command: ArgumentParser) -> None:
    command.add_argument("folder", nargs="?", default=".", type=Path, help="default: this one")
    examples = sorted(path.stem for path in EXAMPLES.glob("*.yaml"))
    start = command.add_mutually_exclusive_group()
    start.add_argument(
        "--example", choices=examples, type=str.lower, help="start from a small recipe for this method"
    )
    start.add_argument(
        "--from", dest="config", metavar="FILE", type=Path, help="convert an axolotl or LLaMA-Factory config"
    )


def _build(command: ArgumentParser) -> None:
    command.add_argument("asset", nargs="?", metavar="ASSET", help="or REF/ASSET; default: the trained one")
    command.add_argument(
        "--recipe",
        type=_recipe_name,
        metavar="NAME",
        help="or a sweep, a tag or a fingerprint; default: default",
    )
    _settings(command)
    _json(command, "end with the result's path and fingerprint")


def _resume(command: ArgumentParser) -> None:
    command.add_argument("fingerprint", help="its first 6 or more digits, as `lm-assets status` shows them")
    _settings(command)
    _json(command, "end with the result's path and fingerprint")


def _tag(command: ArgumentParser) -> None:
    actions = command.add_mutually_exclusive_group()
    actions.add_argument("ref", nargs="?", type=_recipe_name, metavar="REF", help=_REF)
    command.add_argument("name", nargs="?", metavar="NAME", help="the tag, which is made or moved")
    actions.add_argument("--rollback", metavar="NAME", help="move this tag back to its previous model")
    actions.add_argument("--history", metavar="NAME", help="list this tag's moves")
    actions.add_argument("--remove", metavar="NAME", help="remove this tag")
    command.add_argument(
        "--force", action="store_true", help="tag a model that has not passed its thresholds"
    )
    _json(command)


def _lock(command: ArgumentParser) -> None:
    command.add_argument(
        "--update",
        nargs="*",
        metavar="OWNER/NAME",
        help="move these, or else all, to the Hub's latest commits",
    )


def _plan(command: ArgumentParser) -> None:
    _optional_ref(command, "recipe")
    _settings(command)
    _json(command)
    command.add_argument("--asset", metavar="NAME", help="plan this asset; default: the trained one")
    command.add_argument(
        "--estimate", action="store_true", help="show only the tokens, steps, memory and time"
    )
    command.add_argument(
        "--gpu", metavar="NAME[:COUNT]", help="estimate for these GPUs, such as rtx4090 or h100:8"
    )


def _inspect(command: ArgumentParser) -> None:
    _optional_ref(command, "recipe")
    _settings(command)
    _json(command, "print every entry, as JSON lines")
    command.add_argument("--removed", action="store_true", help="show the rows left out, with reasons")
    command.add_argument("--limit", type=_count, metavar="N", help="show only the first N")


def _images(command: ArgumentParser, message: str) -> None:
    meaning = f"a picture that opens {message}; it may be repeated"
    command.add_argument("--image", type=Path, action="append", default=[], metavar="FILE", help=meaning)


def _chat(command: ArgumentParser) -> None:
    _optional_ref(command, "recipe")
    command.add_argument("--prompt", metavar="TEXT", help="answer this, and end")
    command.add_argument("--system", metavar="TEXT", help="a system message")
    _images(command, "the first message")
    command.add_argument("--base", action="store_true", help="also show the untrained model's answer")
    _number(command, "--max-tokens", _count, 256, "in an answer")


def _compare(command: ArgumentParser) -> None:
    command.add_argument("recipes", nargs="*", type=_recipe_name, metavar="REF", help=_REFS)
    command.add_argument(
        "--plot", type=Path, default="outputs/compare.png", metavar="FILE", help="default: %(default)s"
    )
    _json(command)


def _report(command: ArgumentParser) -> None:
    command.add_argument("refs", nargs="*", type=_recipe_name, metavar="REF", help=_REFS)
    command.add_argument("--output", type=Path, metavar="FILE", help="default: outputs/reports/REF.html")
    command.add_argument("--open", action="store_true", dest="in_browser", help="also open it in a browser")


def _answers(command: ArgumentParser) -> None:
    _optional_ref(command, "ref")
    command.add_argument("--against", type=_recipe_name, metavar="REF", help="default: the model's base")
    _number(command, "--limit", _count, 5, "of each kind")
    _json(command)


def _suspects(command: ArgumentParser) -> None:
    _optional_ref(command, "ref")
    command.add_argument("--limit", type=_positive, metavar="N", help="list and answer N rows; default: 20")
    _json(command, "print JSON lines; without --limit, one for every training row")


def _why(command: ArgumentParser) -> None:
    _optional_ref(command, "ref")
    command.add_argument("--prompt", type=_text, required=True, metavar="TEXT")
    _images(command, "the prompt")
    command.add_argument("--answer", type=_text, metavar="TEXT", help="default: the model's own")
    command.add_argument("--limit", type=_positive, metavar="N", help="list N rows; default: 10")
    command.add_argument("--check", action="store_true", help="train without the listed rows, and ask again")
    _json(command, "print JSON lines; without --limit or --check, one for every training row")


def _trace(command: ArgumentParser) -> None:
    meaning = "a recipe, a tag, an output folder, a model's fingerprint, or a source file"
    command.add_argument("subject", help=meaning)
    _json(command)


def _gc(command: ArgumentParser) -> None:
    command.add_argument("--delete", action="store_true", help="remove what is listed")
    command.add_argument(
        "--abandon", action="append", default=[], metavar="RUN", help="let this unfinished run or variant go"
    )
    command.add_argument(
        "--abandon-after", type=_count, metavar="DAYS", help="let unfinished runs go that are this old"
    )


def _serve(command: ArgumentParser) -> None:
    command.add_argument("refs", nargs="+", type=_recipe_name, metavar="REF", help=_REF)
    _parallel(command)
    _number(command, "--port", _count, 8000, "0 for any")
    command.add_argument("--host", default="127.0.0.1", help="any but loopback needs LM_ASSETS_API_KEY")
    _number(command, "--queue", _count, 64, "requests that wait")


def _predict(command: ArgumentParser) -> None:
    command.add_argument("ref", type=_recipe_name, metavar="REF", help=_REF)
    _parallel(command)
    command.add_argument("file", type=Path, help="prompts, or rows whose answers are held back")
    command.add_argument("--output", type=Path, required=True, metavar="OUT.jsonl")
    command.add_argument("--overwrite", action="store_true", help="replace another file of that name")
    command.add_argument("--allow-bad-rows", action="store_true", help="give them no prediction, and go on")
    command.add_argument("--system", metavar="TEXT", help="for rows that have no system message")
    command.add_argument("--schema", type=Path, metavar="FILE", help="hold each answer to this JSON Schema")
    _number(command, "--max-tokens", _positive, 512, "in an answer")
    command.add_argument(
        "--columns", action="append", default=[], metavar="ROLE=FIELD", help="as in prompt=ticket"
    )
    for key in ("format", "encoding", "sheet"):
        command.add_argument(f"--{key}", metavar="NAME", help=f"as a source's `{key}`")
    command.add_argument("--records", choices=("file", "paragraph", "line"), help="one prompt of a text")


def _json(command: ArgumentParser, meaning: str = "print JSON") -> None:
    command.add_argument("--json", action="store_true", help=meaning)


def _settings(command: ArgumentParser) -> None:
    command.add_argument(
        "--set", action="append", default=[], dest="settings", metavar="KEY=VALUE", help="make a variant"
    )


def _optional_ref(command: ArgumentParser, name: str) -> None:
    meaning = f"{_REF}; default: default"
    command.add_argument(name, nargs="?", default="default", type=_recipe_name, metavar="REF", help=meaning)


def _parallel(command: ArgumentParser) -> None:
    _number(command, "--parallel", _positive, 8, "answers written at once")


def _number(command: ArgumentParser, flag: str, read: Callable[[str], int], usual: int, meaning: str) -> None:
    command.add_argument(flag, type=read, default=usual, metavar="N", help=f"{meaning}; default: {usual}")


def _recipe_name(written: str) -> str:
    path = Path(written)
    return path.stem if path.suffix.lower() in (".yaml", ".yml") else path.name


def _text(written: str) -> str:
    if not written.strip():
        raise ArgumentTypeError("is empty")
    return written.encode(errors="replace").decode()


def _count(written: str) -> int:
    if not written.isdecimal():
        raise ArgumentTypeError(f"{written!r} is not a whole number")
    return int(written)


def _positive(written: str) -> int:
    if not (count := _count(written)):
        raise ArgumentTypeError("must be at least 1")
    return count


COMMANDS: dict[str, tuple[Callable[[ArgumentParser], None] | None, str]] = {
    "init": (_init, "Make a working project folder. Files that exist are left alone."),
    "inspect": (_inspect, "Show what is trained on. The data stages are built if needed."),
    "plan": (_plan, "Say what a build would do, and why. Nothing is built."),
    "build": (_build, "Build what is missing or outdated upstream, and then the asset."),
    "resume": (_resume, "Finish a stopped run, whatever its recipe and data say now."),
    "status": (_json, "Say what is built, stale, running or stopped, and list the tags."),
    "chat": (_chat, "Talk to a trained model. Answers are greedy, so they repeat exactly."),
    "answers": (_answers, "Show an evaluated model's worst answers, and those that got worse."),
    "suspects": (_suspects, "List the training rows that are likeliest to be wrong."),
    "why": (_why, "List the training rows that did most to cause an answer."),
    "compare": (_compare, "Show the settings and scores in which models differ, and plot their losses."),
    "report": (_report, "Write one HTML page with models' curves, scores and answers, and print its path."),
    "trace": (_trace, "Go from a model back to its files and rows, or from a file to its models."),
    "tag": (_tag, "Give a model a name and a stable path. With no arguments, list the tags."),
    "serve": (_serve, "Answer OpenAI's chat completions. A model changes when its tag moves."),
    "predict": (_predict, "Write each row of a file with the model's answer. A stopped run resumes."),
    "lock": (_lock, "Write the commit of each Hub model and dataset to lm_assets.lock."),
    "verify": (None, "Read the whole store back, and name what is damaged. The next build replaces it."),
    "gc": (_gc, "List what no output, tag or unfinished run needs. With --delete, remove it."),
}
"""For each command, the function that adds its arguments, and its purpose. Its module has its name."""
