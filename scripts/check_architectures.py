"""Tries the default recipe on a tiny random model of every causal architecture, and writes the table.

    python scripts/check_architectures.py            # all, into docs/reference/architectures.md
    python scripts/check_architectures.py gemma3     # some, printed with their tracebacks

The exit status is 1 if any gives a traceback or a wrong result. llama.cpp's converter must be on the PATH.
"""

import re
import subprocess
import sys
import tempfile
import traceback
import warnings
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from lm_assets.backends.local import LocalBackend  # noqa: E402
from lm_assets.errors import UserError, first_line  # noqa: E402
from lm_assets.models.export.llama_cpp import CONVERTER, find  # noqa: E402
from lm_assets.models.families.configs import KNOWN_MODEL_TYPES, check_supported  # noqa: E402
from lm_assets_tests import tiny  # noqa: E402
from lm_assets_tests.family_check import load_plainly, train_and_check  # noqa: E402
from lm_assets_tests.project import Project, run_here  # noqa: E402

PAGE, HEADING = ROOT / "docs" / "reference" / "architectures.md", "## Results\n"
# Multimodal models that people tune, and that transformers does not list as causal.
MULTIMODAL = ("lfm2_vl", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
MOST_PARAMETERS = 60e6


class NoTinyModel(Exception):
    """The fault is this script's or transformers', so nothing was learned of lm_assets."""


def known_architectures() -> set[str]:
    """The names of the transformers classes that llama.cpp's converter takes as text models."""
    command = [sys.executable, find(CONVERTER), "--print-supported-models"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return set(re.findall(r"- (\w+)$", listing.partition("MMPROJ")[0], re.M))


def save_tiny(kind: str, folder: Path) -> None:
    check_supported({"model_type": kind}, trusted=False)
    try:
        with torch.device("meta"), patch.object(tiny, "_without_zeros", lambda made: made):
            made = tiny.model(kind)
        if (size := sum(x.numel() for x in (*made.parameters(), *made.buffers()))) > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        load_plainly(tiny.save(folder, kind))(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
    except Exception as error:
        raise NoTinyModel(first_line(error)) from error


def row(kind: str, folder: Path, converted: set[str]) -> str:
    save_tiny(kind, base := folder / "base")
    trained = train_and_check(Project(folder / "project", base), base, data={"validation": 1})
    (name,) = transformers.AutoConfig.from_pretrained(trained.merged.path).architectures
    notes = [f"no {path}" for path in trained.fallbacks if path not in ("packing", "fusing")]
    notes = [re.sub(r"(?:\w+\.)+", "", note) for note in notes]
    notes += ["router loss"] if "router_loss" in trained.adapter.metrics else []
    marks = (trained.packed, "fusing" not in trained.fallbacks, name in converted)
    return " | ".join(["passes", *("yes" if mark else "no" for mark in marks), "; ".join(notes)])


def main(kinds: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    converted, rows, failed = known_architectures(), [], False
    loadable = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    KNOWN_MODEL_TYPES.write_text("".join(f"{kind}\n" for kind in sorted(loadable)))
    for kind in kinds or sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL}):
        with tempfile.TemporaryDirectory() as folder, patch.object(LocalBackend, "run", run_here):
            try:
                cells = row(kind, Path(folder), converted)
            except Exception as error:
                outcome = {UserError: "refused", NoTinyModel: "not tried"}.get(type(error), "FAILS")
                reason = re.sub(r"^model: (.*?since )?|; name a.*$", "", first_line(error))
                cells, failed = f"{outcome} | | | | {reason}", failed or outcome == "FAILS"
                if kinds:
                    traceback.print_exc()
        rows.append(f"| `{kind}` | {cells} |")
        print(rows[-1], flush=True)
    if not kinds:
        libraries = ", ".join(f"{name} {version(name)}" for name in ("transformers", "peft", "torch"))
        counts = [sum(f"| {word} |" in line for line in rows) for word in ("passes", "refused", "not tried")]
        table = [
            f"With {libraries}: {counts[0]} passed, {counts[1]} refused, {counts[2]} not tried.\n",
            "| `model_type` | Result | Packing | Fusion | GGUF | Notes |\n|-|-|-|-|-|-|",
        ]
        PAGE.write_text("\n".join([PAGE.read_text().partition(HEADING)[0] + HEADING, *table, *rows, ""]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
