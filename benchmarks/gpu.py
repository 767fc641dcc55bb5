"""The GPU tests, then LoRA on random 1B and 8B Llamas against Trainer + peft. It needs no network."""

import argparse
import subprocess
import sys

import numpy as np
from contest import contest
from turns import Work

_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS = {
    "1B": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
# On the 8B, twice these micro-batches would not fit in 80 GB.
PEERS = {
    "1B": [
        {"micro_batch": 16},
        {"micro_batch": 16, "flat": True},
        {"micro_batch": 32, "compile": True},
        {"micro_batch": 32, "compile": True, "flat": True, "flex": True},
    ],
    "8B": [
        {"micro_batch": 8},
        {"micro_batch": 16, "flat": True},
        {"micro_batch": 16, "compile": True},
        {"micro_batch": 16, "compile": True, "flat": True, "flex": True},
    ],
}
TESTS = [
    f"lm_assets_tests/{name}.py"
    for name in (
        "models/test_packed_forward",
        "models/test_prefix_trees",
        "training/test_gpu",
        "training/test_gpu_recipes",
    )
]
BATCH, UNTIMED = 64, 2


def rows(count: int) -> list[Work]:
    """Lengths and answers about as long as GSM8K's. Token frequencies are skewed, so that the loss falls."""
    chance, made = np.random.RandomState(0), []
    for length in chance.lognormal(5.2, 0.35, count).clip(40, 512).astype(int):
        ids = (chance.zipf(1.2, length) % _LLAMA["vocab_size"]).tolist()
        prompt = int(0.35 * length)
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="some of tests, 1B and 8B; default: all")
    parser.add_argument("--steps", type=int, default=4, help="the timed steps of a run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for part in options.parts or ["tests", *MODELS]:
        if part == "tests":
            if subprocess.call([sys.executable, "-m", "pytest", "-q", "--noconftest", "-k", "cuda", *TESTS]):
                sys.exit("The GPU tests failed.")
            continue
        work = {"model": MODELS[part], "rows": rows(BATCH * (UNTIMED + options.steps)), "batch": BATCH}
        work |= {"lora": True, "precision": "bf16", "rate": 1e-4, "untimed": UNTIMED}
        work |= {"trainer": "trainer", "checked": ["losses"]}
        trial = work | {"rows": work["rows"][: BATCH * (UNTIMED + 2)]}
        if not contest(f"LoRA on the {part} Llama", work, trial, [PEERS[part]], options.repeats):
            sys.exit(1)


if __name__ == "__main__":
    main()
