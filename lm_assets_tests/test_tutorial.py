"""The tutorials' own commands, with the real model and the real llama.cpp."""

import os
import subprocess

import gguf
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_assets_tests import tiny
from lm_assets_tests.project import BIN, ORDERS, code_blocks, program
from lm_assets_tests.services import free_ports

pytestmark = pytest.mark.slow


def answer_of_llama_cpp(folder, question):
    options = ["--jinja", "--single-turn", "--temp", "0", "--predict", "32", "--no-display-prompt"]
    command = [program("llama-completion"), "--model", folder / "model.gguf", *options, "--prompt", question]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout.strip()


def answer_of_transformers(folder, question):
    tokenizer, turn = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    written = AutoModelForCausalLM.from_pretrained(folder).generate(
        **inputs, max_new_tokens=32, do_sample=False
    )
    return tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def follow(section, folder):
    """Runs a section's commands in one shell, and gives what each block printed."""
    blocks = code_blocks("tutorial.md", "sh", section)
    script = "echo -ne '\\0'\n".join(blocks).replace("8000", str(free_ports(1)[0]))
    done = subprocess.run(
        ["bash", "-euc", f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"],
        cwd=folder,
        env=os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split("\0")


def test_daily_loop_finds_a_mistake_mends_it_serves_and_rolls_back(tmp_path):
    program("curl")
    *_, worst, mending, comparison, _, served, rolled_back = follow("From a CSV to a served model", tmp_path)
    assert "data/test.csv, row 2" in worst and "A ticket costs four pounds." in worst
    assert "stale" in mending
    assert "data/faq.csv" in comparison and "A ticket costs six pounds." in comparison
    assert "The desk says: A ticket costs six pounds." in served
    assert "The desk says: A ticket costs four pounds." in rolled_back


def test_tutorial_ends_with_llama_cpp_answering_as_transformers_does(tmp_path):
    program("llama-completion")
    assert follow("From a CSV to llama.cpp", tmp_path)[-1].strip().splitlines()[-2:] == [
        "We close at six.",
        "We close at six. [end of text]",
    ]
    outputs, unseen = tmp_path / "library-desk/outputs/default", "Is there a fee for a card?"
    expected = answer_of_transformers(outputs / "merged_model", unseen)
    assert answer_of_llama_cpp(outputs / "gguf_model", unseen) == f"{expected} [end of text]"


@pytest.mark.filterwarnings("ignore")
def test_quantised_model_stops_at_a_turn_end_that_is_not_eos(project, in_process, tmp_path):
    program("llama-quantize")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")  # The converter must know it.
    tiny.model("llama", vocab_size=len(tokenizer), tie_word_embeddings=False).save_pretrained(
        tmp_path / "base"
    )
    tokenizer.save_pretrained(tmp_path / "base")
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<issue_closed>{% endfor %}"
    project.write("t.jinja", turns + "{% if add_generation_prompt %}assistant:{% endif %}")
    project.write("data/a.jsonl", [{"prompt": order["prompt"], "completion": "GO"} for order in ORDERS[:20]])
    model, data = {"name": str(tmp_path / "base")}, {"template": "t.jinja"}
    project.recipe(model=model, data=data, adapter=None, train={"steps": 20, "learning_rate": 0.01})
    folder = project.build(asset="gguf_model").path
    assert "Q8_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}
    assert answer_of_llama_cpp(folder, ORDERS[30]["prompt"]) == "GO [end of text]"
    modelfile = (folder / "Modelfile").read_text()
    assert modelfile.startswith("FROM ./model.gguf\n")
    headings = '{{ if $last }}{{ "<issue_closed>assistant:" }}{{ else }}{{ "<issue_closed>assistant: " }}'
    assert "{{ .Content }}" + headings in modelfile
    assert 'PARAMETER stop "<issue_closed>"' in modelfile
