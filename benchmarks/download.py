"""Downloads the benchmarks' public data sets by name, each from a fixed commit on GitHub."""

import argparse
import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

SERVER = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class DataSet:
    repository: str
    commit: str
    files: dict[str, str]
    """The SHA-256 of each file, by its path in the repository."""


SETS = {
    "gsm8k": DataSet(
        "openai/grade-school-math",
        "3101c7d5072418e28b9008a6636bde82a006892c",
        {
            "grade_school_math/data/train.jsonl": (
                "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465"
            ),
            "grade_school_math/data/test.jsonl": (
                "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
            ),
        },
    ),
    "wikitext2": DataSet(
        "pytorch/examples",
        "77f55b912142e11fcfdf5b530231fb9c52f181e8",
        {
            "word_language_model/data/wikitext-2/valid.txt": (
                "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8"
            ),
            "word_language_model/data/wikitext-2/test.txt": (
                "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0"
            ),
        },
    ),
    "openai_chat": DataSet(
        "eunseo-com/openai-cookbook",  # A fork of openai/openai-cookbook.
        "550f6dd815f83da5cdf449b29b610af977d42144",
        {
            "examples/data/drone_training.jsonl": (
                "1052efb7af92fb1163e94a4c8d6afcb66546661e2f662d48dd21fe7cf53d7537"
            )
        },
    ),
    "preferences": DataSet(
        "hiyouga/LLaMA-Factory",
        "ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30",
        {"data/dpo_en_demo.json": "b949be2421cfa62744afcf1b479f95b299d643d1a4c1c97d1341b314a1aa5cb3"},
    ),
    "banking77": DataSet(
        "PolyAI-LDN/task-specific-datasets",
        "57ec275d8078af65b7731c2a98be812d844a6d6b",
        {
            "banking_data/train.csv": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
            "banking_data/test.csv": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
        },
    ),
    "self_instruct": DataSet(
        "yizhongw/self-instruct",
        "0b26ccaa415992100fa32df62d41b994cf928e23",
        {
            "data/seed_tasks.jsonl": "7779004fa198fdf27cf70a159363879d8a26c53329e11b436af17b3941875f48",
            "human_eval/user_oriented_instructions.jsonl": (
                "81d60a117db495cecedecd9193504fd07c5b5a42f6699ef6b0f9da10fc22f42e"
            ),
        },
    ),
}


def public_file(folder: Path, name: str) -> Path:
    """The file `SET/FILE` in the folder, downloaded if it is missing. One that is there is never replaced."""
    path = (folder.expanduser() / name).resolve()
    data_set = SETS[Path(name).parent.name]
    remote = next(remote for remote in data_set.files if Path(remote).name == Path(name).name)
    url, digest = f"{SERVER}/{data_set.repository}/{data_set.commit}/{remote}", data_set.files[remote]
    if not path.exists():
        from torch.hub import download_url_to_file

        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            download_url_to_file(url, str(path), digest, progress=False)
        except (OSError, RuntimeError) as error:
            sys.exit(f"{url} could not be downloaded: {error}\nSave it as {path}, and run this again.")
    elif hashlib.sha256(path.read_bytes()).hexdigest() != digest:
        print(f"{path} differs from {url}, so its figures may differ from the manual's.", file=sys.stderr)
    return path


def model_folder(model: str) -> str:
    """A Hub model is downloaded here, since the timed processes are offline."""
    if Path(model).is_dir():
        return str(Path(model).resolve())
    return snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors", "merges.txt"])


def write_alpaca_format(sources: list[Path], path: Path) -> None:
    """Self-Instruct's tasks, with one row for each instance."""
    tasks = [json.loads(line) for source in sources for line in source.read_bytes().splitlines()]
    rows = [{"instruction": task["instruction"], **each} for task in tasks for each in task["instances"]]
    path.write_text(json.dumps(rows, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that gets them")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(SETS)}; default: all")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SETS):
        parser.error(f"there is no set {min(unknown)}")
    for name in options.names or SETS:
        paths = [public_file(options.data, f"{name}/{Path(remote).name}") for remote in SETS[name].files]
        if name == "self_instruct" and not (derived := paths[0].with_name("alpaca_format.json")).exists():
            write_alpaca_format(paths, derived)
        print(*paths, sep="\n")


if __name__ == "__main__":
    main()
