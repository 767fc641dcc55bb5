"""The memory of `serve` with one adapter and with eight of one base, once each has answered."""

import argparse
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from openai import OpenAI
from scratch import BIN, MODEL, project

from lm_assets import api

DATA = {"sources": ["bundled:orders.jsonl"], "validation": 0}
MESSAGES = [{"role": "user", "content": "Two small lattes, please."}]
CLIENTS = 8


def resident_gb(root: Path, names: list[str]) -> float:
    """After eight clients at once have each had an answer, from the models in turn."""
    command = [BIN / "lm-assets", "serve", *names, "--port", "0"]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = (print(line, end="") or line for line in server.stdout or ())
            url = next(re.findall(r"http\S+", line)[0] for line in lines if line.startswith("Serving"))
            chat = OpenAI(base_url=url, api_key=os.environ.get("LM_ASSETS_API_KEY", "none")).chat.completions
            with ThreadPoolExecutor(CLIENTS) as pool:
                asked = (names * CLIENTS)[:CLIENTS]
                list(pool.map(lambda name: chat.create(model=name, messages=MESSAGES, max_tokens=8), asked))
            return psutil.Process(server.pid).memory_info().rss / 1e9
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    names = [f"adapter{seed}" for seed in range(CLIENTS)]
    with project(DATA) as made:
        for seed, name in enumerate(names):
            train = {"steps": 1, "batch_size": 1, "learning_rate": 1e-3, "seed": seed}
            recipe = {
                "model": {"name": options.model},
                "data": DATA,
                "adapter": {"init": "default"},
                "train": train,
            }
            (made.root / f"recipes/{name}.yaml").write_text(json.dumps(recipe))
            api.build(recipe=name, project=made.root)
        one, eight = resident_gb(made.root, names[:1]), resident_gb(made.root, names)
    print(f"One adapter: {one:.2f} GB. Eight: {eight:.2f} GB, which is {eight / one:.2f} times as much.")


if __name__ == "__main__":
    main()
