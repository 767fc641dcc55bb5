"""An environment for the tests, and stand-ins for a model that plays it."""

import json
import random

import psutil
import torch
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import get_json_schema

from lm_assets.data.tokenizing.tokenizer import TEMPLATES
from lm_assets.inference.generator import Generator
from lm_assets_tests import tiny
from lm_assets_tests.data.serving import TRL
from lm_assets_tests.faults import gone

VAULT = '''
class Vault:
    def reset(self, code, **row):
        self.code, self.opened = code, False
        return " Be quick."

    def peek(self) -> str:
        """Gives the code."""
        return f"It is {self.code}."

    def unlock(self, code: int) -> str:
        """Opens it.

        Args:
            code: Its code.
        """
        if code != self.code:
            raise ValueError("Wrong.")
        self.opened = True
        return "Open."

    def get_reward(self):
        return float(self.opened)
'''
SERVER = '''
import os, time
from mcp.server.mcpserver import MCPServer

server, notes = MCPServer("notes"), []

@server.tool()
def note(text: str) -> str:
    """Keeps a note, and lists all."""
    if text == "die":
        os._exit(1)
    if text == "hang":
        time.sleep(600)
    notes.append(text)
    return ",".join(notes)

server.run()
'''
ROWS = [{"prompt": "Open the vault.", "code": code} for code in range(1, 9)]
AGENT = {"type": "grpo", "environment": "vault.py:Vault", "generations": 4, "max_turns": 4}


def save_model(folder, template="qwen2_5"):
    tiny.save(folder, template=TRL[template].read_text(), max_position_embeddings=4096)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(folder)
    return folder


def with_vault(project, source=VAULT, rows=ROWS, objective=(), **changes):
    project.write("vault.py", source)
    project.write("data/tasks.jsonl", rows)
    settings = {"objective": AGENT | dict(objective), "adapter": {"init": "default"}}
    return project.recipe(**settings | {"train": {"steps": 2, "batch_size": 2}} | changes)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def last_result(prompt):
    return prompt.rpartition("<tool_response>\n")[2].partition("\n</tool_response>")[0]


def expert(prompt, chance):
    if "Open." in (result := last_result(prompt)):
        return "Done."
    return call("unlock", code=int(result[6:-1])) if result.startswith("It is") else call("peek")


def erratic(prompt, chance):
    """It also guesses, calls twice at once, spells a call its own way, and names an unknown tool."""
    slips = [call("unlock", code=0), f"{call('peek')}\n{call('peek')}", call("peek").replace(": ", ":")]
    return chance.choice([*[expert(prompt, chance)] * 8, *slips, call("smash"), "No."])


def script(monkeypatch, model, policy):
    """Every model writes what `policy` gives for its prompt's text. Returns each answer, as it ends."""
    tokenizer, written = AutoTokenizer.from_pretrained(model), []

    def write(generator, answers, watch, arrivals=None):
        while answers:
            for answer in answers:
                request = answer.request
                if request.max_new_tokens == 1:  # It only fills the prefix cache.
                    continue
                text = policy(tokenizer.decode(request.prompt), random.Random(str(request.seed)))
                tokens = tokenizer.encode(text, add_special_tokens=False)
                answer.tokens = tokens[: request.max_new_tokens]
                answer.stop = tokenizer.eos_token_id if len(tokens) < request.max_new_tokens else None
                written.append(answer)
                if watch:
                    watch(answer)
            answers = arrivals() if arrivals else []

    monkeypatch.setattr(Generator, "write", write)
    return written


def save_calling_model(folder):
    """A tiny model that really calls the vault's tools, with a code that is right only by chance."""
    tokenizer = tiny.tokenizer(template=(TEMPLATES / "chatml.jinja").read_text())
    exec(VAULT, scope := {})
    tools = [get_json_schema(getattr(scope["Vault"], name)) for name in ("peek", "unlock")]
    model, chance = (
        tiny.model("llama", max_position_embeddings=2048, initializer_range=0.02),
        random.Random(0),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(250):
        messages = [{"role": "user", "content": "Open the vault. Be quick."}]
        steps = [("peek", {}, "It is 1."), ("unlock", {"code": chance.choice([1, 2])}, "Open.")]
        for name, arguments, result in steps[chance.randrange(2) :]:
            calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
            messages += [{"role": "assistant", "content": "", "tool_calls": calls}]
            messages += [{"role": "tool", "content": result}]
        messages.append({"role": "assistant", "content": "Done."})
        ids = tokenizer.apply_chat_template(messages, tools, return_tensors="pt")["input_ids"]
        model(ids, labels=ids.where(torch.arange(ids.shape[1]) > 280, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def running_in(folder):
    """Tools run in the project's folder, and so does whatever they start."""
    others = (p for p in psutil.process_iter(["cwd"]) if p.pid != psutil.Process().pid)
    return [process for process in others if process.info["cwd"] == str(folder) and not gone(process)]
