"""axolotl's datasets, prompt strategies and chat templates."""

import re
from string import Formatter

from lm_assets.recipe.peers import sources, training
from lm_assets.recipe.peers.config import Key
from lm_assets.recipe.peers.conversion import Conversion
from lm_assets.recipe.peers.sources import CUSTOM_FORMAT, Source, columns

_INSTRUCTIONS = {
    "alpaca": ("instruction", "input", "output"),
    "alpaca_instruct": ("instruction", "input", "output"),
    "alpaca_chat": ("instruction", "input", "output"),
    "gpteacher": ("instruction", "input", "response"),
    "oasst": ("INSTRUCTION", "", "RESPONSE"),
}
# The prompt's field, for the strategies named `chatml.X` and `llama3.X`.
_PROMPTS = {
    "argilla": "instruction",
    "icr": "input",
    "intel": "question",
    "prompt_pairs": "prompt",
    "ultra": "prompt",
}
_OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
_FILE = re.compile(r"\.(jsonl?|csv|tsv|parquet|arrow|txt|gz|zst)$|^[./~]|[*]|://|/.*/", re.IGNORECASE)


def convert(out: Conversion) -> None:
    config = out.config
    listed = config.first("pretraining_dataset datasets")
    if not listed.given:
        out.cannot(config["datasets"], "the config names no data")
    data = _Datasets(out, pretraining=listed.name == "pretraining_dataset")
    out.put("data.sources", data.read(listed, trained=True))
    out.credit("data.sources", listed)
    held_out = config["test_datasets"]
    training.validation(out, data.read(held_out, trained=False), held_out)
    out.copy("data.max_length", 512)
    data.choose_template()
    data.choose_limit()

    if data.texts:
        joined, apart = data.pretraining, config["pretrain_multipack_attn"]
        out.put("data.packing", "blocks" if joined else "windows")
        if joined:
            out.put("data.attention", "document" if apart.flag(True) else "block", apart)
            out.needless("text is always packed into full blocks", config["sample_packing"])
    if (overlong := config["excess_length_strategy"]).word("drop") in _OVERLONG:
        out.put("data.overlong", _OVERLONG[overlong.word("drop")], overlong)
    if config["train_on_inputs"].flag():
        out.put("data.train_on", "all", config["train_on_inputs"])
    if config["dataset_exact_deduplication"].flag():
        out.put("data.deduplicate", "exact", config["dataset_exact_deduplication"])
    if (shuffled := config["shuffle_merged_datasets"]).given and not shuffled.flag():
        out.differs(shuffled, "rows are always drawn in a shuffled order")
    out.put("data.min_tokens", config["min_sample_len"].number() or None, config["min_sample_len"])
    out.copy("data.system", read=Key.text)
    out.copy("data.template_variables", read=lambda key: key.value)


class _Datasets:
    def __init__(self, out: Conversion, pretraining: bool) -> None:
        self.out, self.pretraining, self.texts = out, pretraining, False
        self.objective = out.values.get("objective.type", "sft")
        self.templates: list[tuple[Key, str]] = []
        """The template that each dataset asks for: a name, or Jinja."""
        self.limits: list[tuple[Key, int | None]] = []

    def read(self, listed: Key, trained: bool) -> list[Source]:
        converted = []
        for entry in [listed] if isinstance(listed.value, dict) else listed.children():
            if not isinstance(entry.value, dict):
                self.out.use(entry)
                entry = Key(entry.name, {"path": entry.value})
            places, share, shape = self._places(entry), self._share(entry, trained), self._shape(entry)
            converted += [place | share | shape for place in places]
        return converted

    def _places(self, entry: Key) -> list[Source]:
        out, path, files = self.out, entry["path"], entry["data_files"]
        written, revision = path.text().strip(), entry["revision"]
        out.needless("a file's type is known by its name", entry["ds_type"], entry["input_format"])
        out.needless("a dataset's own code is never run", entry["trust_remote_code"])
        if not written:
            out.cannot(path, "the dataset has no path")
            return []
        out.use(path, files)
        on_disk = out.find(written)
        local = on_disk or _FILE.search(written) or written in ("json", "csv", "parquet", "arrow", "text")
        names = [file.text() for file in files.children()] if not isinstance(files.value, dict) else []
        if files and not names:
            out.cannot(files, "list the files of one split")
        elif names and local:
            names = [name if out.find(name) or not on_disk else str(on_disk / name) for name in names]
            return [sources.located(out, files, name) for name in names]
        elif names and re.fullmatch(r"[0-9a-f]{40}", revision.text()):
            out.use(revision)
            return [{"path": f"hf://datasets/{written}@{revision.text()}/{name}"} for name in names]
        elif names:
            out.cannot(
                files, "files of a Hub dataset are named with a commit; give its 40 digits as `revision`"
            )
        elif local and not (on_disk and on_disk.is_dir()):
            return [sources.located(out, path, written)]
        out.use(entry["name"], revision)
        chosen = {
            "dataset": out.path(written) if on_disk else written,
            "config": entry["name"].text(),
            "split": re.sub(r"\[[^]]*]", "", entry["split"].text()),
            "revision": revision.text(),
        }
        return [{key: value for key, value in chosen.items() if value}]

    def _share(self, entry: Key, trained: bool) -> Source:
        out, split, shards = self.out, entry["split"], entry["shards"]
        out.use(split)
        start = re.fullmatch(r"[\w.-]+\[0?:(\d+)(%?)]", split.text().replace(" ", ""))
        share = int(start[1]) / 100 if start and start[2] else 1
        if "[" in split.text() and not (start and trained):
            out.differs(split, "such a slice cannot be taken, so the whole split is used")
        if not trained:
            return {}
        self.limits.append((split, int(start[1]) if start and not start[2] else None))
        if (weight := share / (shards.number() or 1)) == 1:
            return {}
        for key in [split] * (share != 1) + [shards] * bool(shards):
            out.differs(key, "the source's `weight` draws that share from all the rows, not from the first")
        return {"weight": weight}

    def choose_limit(self) -> None:
        limited = [key for key, limit in self.limits if limit]
        if len({limit for _, limit in self.limits}) == 1:
            self.out.put("data.limit", self.limits[0][1], *limited)
        else:
            for key in limited:
                self.out.differs(
                    key, "`data.limit` is one number for all sources, so the whole split is used"
                )

    def _shape(self, entry: Key) -> Source:
        out, kind = self.out, entry["type"]
        if isinstance(kind.value, dict):
            return (
                self._user_defined(kind) if self.objective == "sft" else self._user_defined_preference(kind)
            )
        out.use(kind)
        name, _, style = kind.word().partition(":")
        if name in ("completion", "pretrain") or (self.pretraining and not name):
            self.texts = True
            return self._named(entry, text=("text_column field", "text"))
        if name.partition(".")[0] == "chat_template":
            return self._chat(entry, name)
        if self.objective != "sft":
            return self._preference(kind, *name.partition(".")[::2])
        if name in _INSTRUCTIONS:
            style = style or ("chat" if name == "alpaca_chat" else "instruct")
            self.templates.append((kind, "alpaca" if style == "instruct" else style))
            return columns(**dict(zip(("prompt", "input", "completion"), _INSTRUCTIONS[name], strict=True)))
        out.cannot(
            kind, f"{'this kind of dataset is' if name else 'token ids are'} not read; {CUSTOM_FORMAT}"
        )
        return {}

    def _named(self, entry: Key, **roles: tuple[str, str]) -> Source:
        """A source's `columns`. Each role gives the keys that may name its field, and the default name."""
        keys = {role: entry.first(names) for role, (names, _) in roles.items()}
        self.out.use(*keys.values())
        return columns(**{role: key.text(roles[role][1]) for role, key in keys.items()})

    def _chat(self, entry: Key, name: str) -> Source:
        out = self.out
        scope = entry if entry["chat_template"] or entry["chat_template_jinja"] else out.config
        key = scope.first("chat_template_jinja chat_template")
        if key.name.endswith("jinja"):
            out.use(scope["chat_template"])
        self.templates.append((key, key.text("tokenizer_default")))
        for group in ("message_property_mappings", "roles"):
            for inner in entry[group].children():
                sources.tag(out, inner.name.rpartition(".")[2], inner)
        for meaning in ("role", "content"):
            sources.tag(out, meaning, entry[f"message_field_{meaning}"])
        for field, usual in (
            ("field_thinking", ("thinking", "reasoning", "reasoning_content")),
            ("message_field_training", ("train", "training", "weight")),
            ("message_field_training_detail", ("train_detail",)),
            ("train_on_eos", ("turn",)),
            ("train_on_eot", ("turn",)),
        ):
            if entry[field].word() in usual:
                out.needless("it is so by default", entry[field])
            elif entry[field].given:
                out.differs(entry[field], f"it is always taken to be `{usual[0]}`")
        out.needless(
            "the chat template lays out reasoning", entry["template_thinking_key"], entry["split_thinking"]
        )
        if entry["drop_system_message"].flag():
            out.differs(entry["drop_system_message"], "system messages are kept; see `data.allow_dropping`")
        if {name.lower() for name in entry["roles_to_train"].names()} <= {"assistant", "gpt", "model"}:
            out.needless("it is so by default", entry["roles_to_train"])

        messages = ("field_messages", "messages")
        if self.objective == "sft":
            return self._named(entry, messages=messages, tools=("field_tools", ""))
        sides = {side: (f"field_{side}", side) for side in ("chosen", "rejected")}
        return self._named(entry, **({} if "argilla" in name else {"messages": messages}), **sides)

    def _preference(self, kind: Key, template: str, fields: str) -> Source:
        answers = {"completion": "completion", "label": "label"}
        if self.objective != "kto":
            answers = {"chosen": "chosen", "rejected": "rejected"}
        if template in ("", "passthrough"):
            self.templates.append((kind, "plain"))
            return columns(prompt="prompt", **answers)
        self.templates.append((kind, template))
        if template not in ("chatml", "llama3") or fields not in (*_PROMPTS, "default", "argilla_chat"):
            self.out.cannot(kind, f"this kind of dataset is not read; {CUSTOM_FORMAT}")
        elif fields == "argilla_chat":
            return columns(
                **({"messages": "completion", "label": "label"} if "label" in answers else answers)
            )
        elif fields == "argilla" and self.objective != "kto":
            answers = {side: f"{side}_response" for side in answers}
        return columns(system="system", prompt=_PROMPTS[fields], **answers) if fields in _PROMPTS else {}

    def _user_defined_preference(self, kind: Key) -> Source:
        self.templates.append((Key(kind.name, None), "plain"))
        answers = ("completion", "label") if self.objective == "kto" else ("chosen", "rejected")
        for role in ("prompt", *answers):
            if (layout := kind[f"{role}_format"]).text(f"{{{role}}}") == f"{{{role}}}":
                self.out.use(layout)
            else:
                self.out.cannot(
                    layout, "the words around a field belong in a chat template; see `data.template`"
                )
        roles = {role: (f"field_{role}", role) for role in ("prompt", *answers)}
        return self._named(kind, system=("field_system", ""), **roles)

    def _user_defined(self, kind: Key) -> Source:
        layout, bare = kind["format"], kind["no_input_format"]
        try:
            jinja = (
                "{{ bos_token or '' }}{% for message in messages %}{% if message.role == 'system' %}"
                + _jinja(kind["system_format"].text("{system}"), system="message.content")
                + "{% elif message.role == 'assistant' %}{{ message.content }}{{ eos_token }}"
                + "{% elif message.input %}"
                + _jinja(
                    layout.text("{instruction} {input} "),
                    instruction="message.instruction",
                    input="message.input",
                )
                + "{% else %}"
                + _jinja(bare.text(layout.text("{instruction} ")), instruction="message.content", input="''")
                + "{% endif %}{% endfor %}"
            )
        except (KeyError, ValueError):
            self.out.cannot(layout, "a format may hold only `{instruction}` and `{input}`")
            return {}
        self.templates.append((Key(layout.name, None), jinja))
        self.out.use(layout, bare, kind["system_format"])
        if system := kind["system_prompt"]:
            self.out.put("data.system", self.out.values.get("data.system", system.text()), system)
            if len(self.out.config["datasets"].children()) > 1:
                self.out.differs(
                    system, "`data.system` is one message, for every dataset's rows that have none"
                )
        fields = {"system": "system", "prompt": "instruction", "input": "input", "completion": "output"}
        return self._named(kind, **{role: (f"field_{name}", name) for role, name in fields.items()})

    def choose_template(self) -> None:
        """Chooses the recipe's one template. A chat dataset's is preferred, since it suits the others too."""
        out = self.out
        general = [out.config["chat_template"], out.config["chat_template_jinja"]]
        if not any(key.name in (setting.name for setting in general) for key, _ in self.templates):
            out.needless("no dataset uses it", *general)
        if not self.templates:
            return
        key, chosen = min(self.templates, key=lambda asked: "chat_template" not in asked[0].name)
        if key.name.endswith("jinja") and "{" not in chosen:
            out.put("data.template", out.path(chosen), key)
        elif "{" in chosen:
            sources.written_template(out, key, chosen)
        elif chosen == "tokenizer_default":
            out.needless("it is so by default", key)
        elif chosen == "plain":
            out.put("data.template", chosen, key)
        else:
            sources.named_template(out, key, chosen)
        for other, name in self.templates:
            if name == chosen:
                out.use(other)
            else:
                out.differs(other, "a recipe has one chat template, so this dataset gets that of another")


def _jinja(layout: str, **fields: str) -> str:
    """Converts a format string to Jinja, quoting its literal text."""
    parts = [
        part
        for words, field, *_ in Formatter().parse(layout)
        for part in (repr(words), field and fields[field])
    ]
    return "".join(f"{{{{ {part} }}}}" for part in parts if part and part != "''")
