"""Converts every example in checkouts of axolotl and LLaMA-Factory, and counts the outcomes.

python scripts/convert_peer_examples.py CHECKOUT... [--list]
"""

import argparse
from collections import Counter
from contextlib import chdir
from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.recipe.peers.converting import CannotConvert, NotAConfig, convert


def outcome(file: Path) -> tuple[str, str]:
    try:
        values = convert(file, Path()).values
    except CannotConvert as error:
        return "names what it cannot do", error.notes[0].reason
    except NotAConfig:
        return "not a training config", ""
    except UserError as error:
        return "FAILS", str(error)
    method = "full" if "adapter" in values else "QLoRA" if "model.quantize" in values else "LoRA"
    objective = values.get("objective.type", "sft")
    return "converts", method if objective == "sft" else objective


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument("--list", action="store_true", help="also print each file's outcome")
    arguments = parser.parse_args()
    failed = False
    for checkout in arguments.checkouts:
        with chdir(checkout):
            found = {file: outcome(file) for file in sorted(Path("examples").rglob("*.y*ml"))}
        print(f"{checkout}: {len(found)} files")
        for result, total in Counter(result for result, _ in found.values()).most_common():
            print(f"  {total:4} {result}")
            for detail, count in Counter(
                own for kind, own in found.values() if kind == result and own
            ).most_common():
                print(f"       {count:4} {detail}")
            failed |= result == "FAILS"
        for file in found if arguments.list else ():
            print(file, *found[file], sep="\t")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
