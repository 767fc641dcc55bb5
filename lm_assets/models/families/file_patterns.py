"""Which of a model folder's files are which. Nothing here imports torch."""

from pathlib import Path

TOKENIZER = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*"),
)
CONFIG = ("config.json", "generation_config.json")
CODE = ("*.py",)
VOCABULARIES = ("*.model",)
# These are in no base's fingerprint, since training reads none of them.
PROCESSOR = ("*processor_config.json",)
# The first kind that a model has is the one used.
WEIGHTS = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
)


def small_files(folder: Path) -> dict[str, Path]:
    return matching(folder, TOKENIZER + CONFIG + CODE)


def matching(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    return {path.relative_to(folder).as_posix(): path for path in paths}
