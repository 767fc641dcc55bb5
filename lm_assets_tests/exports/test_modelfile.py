"""What real Ollama renders from a Modelfile, against `apply_chat_template`."""

from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2 import TemplateError

from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.data.tokenizing.tokenizer import TEMPLATES
from lm_assets.models.export import llama_cpp
from lm_assets.models.export.modelfile import modelfile
from lm_assets_tests import tiny
from lm_assets_tests.exports import vocabularies

pytestmark = pytest.mark.filterwarnings("ignore")

PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
TEXTS = ['Say "{{ .Prompt }}"', "No.", "Why?", "It is\ntext.", "Zürich?", "Yes.", "Bye"]
TURNS = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(TEXTS)]
SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.fixture
def served(ollama, converter_here, tmp_path):
    """Gives a chat template's Modelfile to Ollama, and then the prompts of both for any messages."""
    (ask, create), pieces = ollama, vocabularies.pieces("llama")
    tiny.model("llama", vocab_size=len(pieces), max_position_embeddings=4096).save_pretrained(tmp_path / "in")
    pieces.save_pretrained(tmp_path / "in")
    llama_cpp.convert(tmp_path / "in", tmp_path / "model.gguf", "tiny", "f32", {})
    tokenizer, names = tiny.tokenizer(), {}

    def serve(source):
        tokenizer.chat_template = source
        text, differences = modelfile("model.gguf", ChatTemplate.of(tokenizer), "", ["</s>"])
        assert all(f"# {line}\n" in text for line in differences)
        if text not in names:
            (tmp_path / "Modelfile").write_text(text)
            create(names.setdefault(text, f"tiny{len(names)}"), tmp_path / "Modelfile")

        def theirs(messages):
            options = {"num_ctx": 4096, "num_thread": 1}
            said = ask(
                "/api/chat", model=names[text], messages=messages, options=options, _debug_render_only=True
            )
            return said["_debug_info"]["rendered_template"]

        def ours(messages):
            render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
            with suppress(TemplateError):
                if messages[-1]["content"] in (text := render(messages)):
                    return text
            # Idefics' and LLaVA's templates take only typed parts.
            return render([m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages])

        return theirs, ours, " ".join(differences)

    return serve


@pytest.mark.slow
def test_ollama_renders_the_prompts_of_every_published_and_built_in_template(served):
    paths = [
        p
        for p in sorted([*PUBLISHED.glob("*.jinja"), *TEMPLATES.glob("*.jinja")])
        if "_training" not in p.stem
    ]
    whole, faults = set(), []
    for path in paths:
        theirs, ours, said = served(path.read_text())
        if "passed as it is" in said:
            assert theirs(TURNS[:1]) == TEXTS[0]
            continue
        systems = [[]] if "no place for a system" in said else [[], SYSTEM]
        lengths = (1,) if "earlier turns" in said else (1, 3) if "only three" in said else (1, 3, 7)
        chats = [system + TURNS[:length] for system in systems for length in lengths]
        faults += [(path.stem, len(chat)) for chat in chats if theirs(chat) != ours(chat)]
        whole |= {path.stem} if len(chats) == 6 else set()
    assert faults == []
    assert {"gptoss", "smollm2", "gemma3", "llama3_1", "mistral", "qwen3", "phi3", "chatml"} <= whole


@pytest.mark.slow
def test_quotes_braces_and_unprintable_characters_stay_text(served):
    theirs, ours, said = served(vocabularies.turns('{{ \'"""{{ .X }}\\\\ \u200b\u00a0\t\' }}', "</s>"))
    assert (theirs(SYSTEM + TURNS), said) == (ours(SYSTEM + TURNS), "")


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ loop.index }}. {{ m.content }}", "only three are exact"),
        ("{{ m.content if loop.last or m.role == 'system' }}", "earlier turns"),
        ("{{ m.content if m.role != 'system' }}", "no place for a system message"),
        ("{{ m.content | trim }}", "trimmed"),
        ("{{ m.content.split('</think>')[-1] }}", "thinking"),
        ("{{ m.content }}{{ tools }}", "Tools"),
        ("{{ m.content | upper }}", "passed as it is"),
    ],
)
def test_what_cannot_be_rendered_is_said(turn, expected):
    tokenizer = tiny.tokenizer(template="{% for m in messages %}" + turn + "</s>{% endfor %}")
    (difference,) = modelfile("model.gguf", ChatTemplate.of(tokenizer), "", []).differences
    assert expected in difference
