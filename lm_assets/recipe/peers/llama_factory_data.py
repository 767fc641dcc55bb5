"""LLaMA-Factory's datasets, which its config names and other files describe."""

import re
from pathlib import Path

from lm_assets.recipe.files import read_foreign
from lm_assets.recipe.peers import sources, training
from lm_assets.recipe.peers.config import Key
from lm_assets.recipe.peers.conversion import Conversion
from lm_assets.recipe.peers.images import NAMES_START_AT_FILE
from lm_assets.recipe.peers.sources import CUSTOM_FORMAT, Source, columns

_INFO = "dataset_info.json"
_ROLES = {"query": "input", "response": "completion", "kto_tag": "label", "images": "image"}
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_TAGS = {"observation": "tool"}


def convert(out: Conversion, stage: str) -> None:
    config = out.config
    listed, held_out = config["dataset"], config["eval_dataset"]
    info, folder = _catalogue(out, config["dataset_dir"])
    if info is None:
        return
    out.put("data.sources", _sources(out, listed, info, folder, stage), listed)
    out.use(held_out)
    training.validation(out, _sources(out, held_out, info, folder, stage), held_out)
    out.copy("data.limit")
    out.copy("data.max_length", 2048)
    if (mix := config["mix_strategy"]).word() == "concat":
        out.needless("it is so by default", mix)

    template, thinking = config["template"], config["enable_thinking"]
    if stage == "pt":
        joined = config["packing"].flag(True)
        out.put("data.packing", "blocks" if joined else "windows", config["packing"])
        out.put("data.attention", "block" if joined else None)
        out.needless("plain text has no chat template", template)
        return
    out.differs(
        config["cutoff_len"],
        "a longer row loses its end here, and so its answer first, where LLaMA-Factory shortens the prompt "
        "too and keeps the answer. Remove `data.max_length` to train every row whole",
    )
    if template.word() == "empty":
        out.put("data.template", "plain", template)
    elif template.given:
        sources.named_template(out, template, template.word())
    if thinking.given and not thinking.flag():
        out.put("data.template_variables", {"enable_thinking": False}, thinking)
    else:
        out.needless("it is so by default", thinking)
    out.copy("data.system", read=Key.text)
    for name, choice in (("train_on_prompt", "all"), ("mask_history", "last_turn")):
        if config[name].flag():
            out.put("data.train_on", choice, config[name])


def _catalogue(out: Conversion, key: Key) -> tuple[Key | None, Path | None]:
    """The datasets' descriptions, and the folder of their files. With no folder, every name is a Hub id."""
    out.use(key)
    if isinstance(key.value, dict):
        return key, Path()
    if key.text() == "ONLINE":
        return Key(_INFO, {}), None
    if key.text().startswith("REMOTE:"):
        out.cannot(key, f"{_INFO} is not read from the Hub; download that folder, and name it")
    elif file := out.find(f"{key.text('data')}/{_INFO}"):
        return Key(_INFO, read_foreign(file, str(file))[0]), file.parent
    else:
        out.cannot(key, f"its {_INFO} was not found; run this in the folder where LLaMA-Factory is run")
    return None, None


def _sources(out: Conversion, listed: Key, info: Key, folder: Path | None, stage: str) -> list[Source]:
    converted: list[Source] = []
    for name in listed.names():
        if folder is None:
            converted.append(_on_the_hub(out, listed, name) | _shape(out, Key(name, {}), stage))
        elif isinstance((entry := info[name]).value, dict):
            out.read += [] if entry in out.read else [entry]
            place, shape = _place(out, entry, folder), _shape(out, entry, stage)
            if folder and "path" in place and "image" in shape["columns"]:
                _check_media_folder(out, entry["file_name"], folder)
            converted.append(
                place | ({"records": "line"} if place.get("path", "").endswith(".txt") else shape)
            )
        else:
            out.cannot(listed, f"{_INFO} has no `{name}`")
    return converted


def _check_media_folder(out: Conversion, file: Key, folder: Path) -> None:
    """LLaMA-Factory looks for images in `media_dir`, which defaults to the folder of its catalogue."""
    key, rows = out.config["media_dir"], folder / file.text()
    theirs = out.find(key.text()) if key else folder
    if theirs and theirs.resolve() == (rows if rows.is_dir() else rows.parent).resolve():
        out.needless(NAMES_START_AT_FILE, key)
    else:
        out.differs(key, f"{NAMES_START_AT_FILE}; move that file to where the names start")


def _on_the_hub(out: Conversion, key: Key, name: str) -> Source:
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        out.cannot(key, "a Hub dataset is named as OWNER/NAME")
    return {"dataset": name}


def _place(out: Conversion, entry: Key, folder: Path) -> Source:
    hub, file, cloud = entry["hf_hub_url"], entry["file_name"], entry["cloud_file_name"]
    if hub:
        out.use(hub, entry["subset"], entry["split"])
        out.needless("the Hugging Face Hub is used", entry["ms_hub_url"], entry["om_hub_url"])
        if entry["folder"]:
            out.cannot(entry["folder"], "a folder of a Hub dataset is named with a commit, in an hf:// path")
        chosen = {"config": entry["subset"].text(), "split": entry["split"].text()}
        return _on_the_hub(out, hub, hub.text()) | {key: value for key, value in chosen.items() if value}
    if file or cloud:
        out.use(file, cloud)
        return sources.located(out, cloud, cloud.text(str(folder / file.text())))
    out.cannot(entry, "data is read from files or the Hugging Face Hub; download it first")
    return {}


def _shape(out: Conversion, entry: Key, stage: str) -> Source:
    form, named = entry["formatting"], entry["columns"]
    out.use(form, entry["ranking"])
    for key in entry["tags"].children():
        meaning = key.name.rpartition(".")[2].removesuffix("_tag")
        sources.tag(out, _TAGS.get(meaning, meaning), key)
    if form.word("alpaca") not in ("alpaca", "sharegpt", "openai"):
        out.cannot(form, f"this kind of dataset is not read; {CUSTOM_FORMAT}")
    alpaca = form.word("alpaca") == "alpaca"
    wanted = ["prompt", "query", "history"] if alpaca else ["messages"]
    wanted += ["chosen", "rejected"] if entry["ranking"].flag() else ["response"] * alpaca
    wanted = ["prompt"] if stage == "pt" else [*wanted, "system", "tools", "kto_tag", "images"]
    if stage == "pt" and named["images"]:
        out.cannot(named["images"], "images are trained on in conversations, not in plain text")
    # Once an entry has `columns`, those that it leaves out have no default.
    usual = {} if named.given else _ALPACA | {"messages": "conversations"}
    out.use(*(named[role] for role in wanted))
    roles = {_ROLES.get(role, role): named[role].text(usual.get(role, "")) for role in wanted}
    return columns(text=roles["prompt"]) if stage == "pt" else columns(**roles)


def convert_v1(out: Conversion) -> str:
    """Converts the datasets, and returns `pairs` or `answers`, since this form names no objective."""
    forms: set[str] = set()
    listed, held_out = out.config["train_dataset"], out.config["eval_dataset"]
    out.put("data.sources", _sources_v1(out, listed, forms), listed)
    out.use(held_out)
    training.validation(out, _sources_v1(out, held_out, set()) if held_out else [], held_out)
    out.copy("data.max_length", 2048)
    return "pairs" if "pair" in forms else "answers"


def _sources_v1(out: Conversion, listed: Key, forms: set[str]) -> list[Source]:
    written = listed.text()
    file = out.find(written)
    if not written.endswith((".yaml", ".yml")):
        entries = [Key(listed.name, {"path": written, "source": "local" if file else "hf_hub"})]
    elif file:
        entries = Key(file.name, read_foreign(file, str(file))[0]).children()
        out.read += entries
    else:
        out.cannot(listed, "that file was not found; run this in the folder where LLaMA-Factory is run")
        return []
    converted = []
    for entry in entries:
        path, origin, form = entry["path"], entry["source"], entry["converter"]
        out.use(path, origin, form, entry["split"], entry["weight"])
        if origin.word() == "local":
            source = sources.located(out, path, path.text())
            forms.add(form.word() or _first_row_form(out, path))
        else:
            source = _on_the_hub(out, path, path.text()) | {"split": entry["split"].text("train")}
            forms.add(form.word())
        if origin.word() == "ms_hub":
            out.cannot(origin, "data is read from files or the Hugging Face Hub; download it first")
        if form.word() not in ("", "alpaca", "sharegpt", "pair"):
            out.cannot(form, f"this kind of dataset is not read; {CUSTOM_FORMAT}")
        if entry["size"]:
            out.differs(entry["size"], "all the rows are used; a source's `weight` takes a share of them")
        converted.append(source | ({"weight": entry["weight"].number()} if entry["weight"] else {}))
    return converted


def _first_row_form(out: Conversion, path: Key) -> str:
    """Guesses a dataset's `converter` from the start of its file, for an entry that names none."""
    if not (file := out.find(path.text())) or not file.is_file():
        return ""
    with file.open(errors="replace") as lines:
        start = lines.read(100_000)
    if re.search(r'(?<!\\)"type":\s*"(video|audio)_url"', start):
        out.cannot(path, "video and audio are not trained on")
    elif re.search(r'(?<!\\)"type":\s*"image_url"', start):
        out.differs(path, f"{NAMES_START_AT_FILE}, and not at the folder where LLaMA-Factory is run")
    return "pair" if re.search(r'(?<!\\)"chosen_messages"', start) else ""
