"""Credentials are never trained on, stored or shown. Those here are drawn at random, and open nothing."""

import json
import random
import string

import pytest

from lm_assets.data.redaction.redactor import Redactor
from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.chat_server import ChatServer, completion
from lm_assets_tests.project import trained_text

DRAW = random.Random(0)


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(DRAW.choices(alphabet, k=length))


def block(kind, lines):
    return "\n".join([f"-----BEGIN {kind}-----", *lines, f"-----END {kind}-----"])


KEY = "ghp_" + noise(36)
SECRETS = {
    "github": KEY,
    "openai": f"sk-proj-{noise(74)}T3BlbkFJ{noise(74)}",
    "openai, of another length": "sk-proj-" + noise(48),
    "anthropic": f"sk-ant-api03-{noise(93)}AA",
    "hugging face": "hf_" + noise(34, string.ascii_letters),
    "aws": "AKIA" + noise(16, string.ascii_uppercase + "234567"),
    "google": "AIza" + noise(35),
    "stripe": "sk_live_" + noise(24),
    "slack": f"xoxb-{noise(12, string.digits)}-{noise(13, string.digits)}-{noise(24)}",
    "npm": "npm_" + noise(36),
    "sendgrid": f"SG.{noise(22)}.{noise(43)}",
    "private key": block("RSA PRIVATE KEY", [noise(64) for _ in range(5)]),
}
HARMLESS = [
    "Set the key to sk-" + "X" * 48 + " or ghp_" + "x" * 36 + ", or YOUR_API_KEY.",
    "postgres://user:password@localhost/db, https://bob:${PASSWORD}@host and ssh://git@host:22/a@b",
    f"Commit {noise(40, '0123456789abcdef')}, call_{noise(24)}, task-{noise(40)}, password: hunter2",
    "AKIAIOSFODNN7EXAMPLE, 123e4567-e89b-12d3-a456-426614174000",
    f"data:image/png;base64,{noise(50)}/EAAA{noise(40)}",
    block("PUBLIC KEY", [noise(64)] * 3)
    + block("PRIVATE KEY", ["... the key goes here, as it was issued ..."] * 2),
]


def stored_bytes(project):
    return b"".join(path.read_bytes() for path in project.path.glob(".lm_assets/results/*/*/*"))


@pytest.mark.parametrize("kind", SECRETS)
def test_a_credential_is_replaced_wherever_prose_puts_it(kind):
    for around in (
        "@",
        "Use @.",
        "(**@**), then",
        "鍵は@です",
        "a\\n@\\nb",
        "KEY=@;",
        '"@"',
        "?k=@&b",
        "@ or @",
    ):
        assert Redactor().text(around.replace("@", SECRETS[kind])) == around.replace("@", "[REDACTED]")


def test_of_a_url_only_the_password_goes_and_an_aws_secret_goes_with_its_id():
    assert Redactor().text("See redis://bob:h4x!9@db.example.com:6379/0.") == (
        "See redis://bob:[REDACTED]@db.example.com:6379/0."
    )
    assert Redactor().text(f"id {SECRETS['aws']}, secret {noise(40)}") == "id [REDACTED], secret [REDACTED]"
    assert Redactor().text(SECRETS["private key"][:190]) == "[REDACTED]"


@pytest.mark.parametrize("text", HARMLESS, ids=range(len(HARMLESS)))
def test_stand_ins_hashes_and_ids_stay(text):
    assert Redactor().text(text) == text


def test_rows_are_redacted_counted_and_listed_unless_the_recipe_keeps_them(project):
    call = {"function": {"name": "login", "arguments": json.dumps({"token": f"\n{KEY}"})}}
    calling = [{"role": "user", "content": "In."}, {"role": "assistant", "tool_calls": [call]}]
    rows = [{"prompt": "Key?", "completion": f"It is {KEY}."}, {"text": "None."}, {"text": KEY}]
    project.write("data/a.jsonl", [*rows, {"messages": calling}])
    examples, tokenizer = project.recipe().examples(), tiny.tokenizer()
    assert trained_text(tokenizer, examples[0]) == ["It is [REDACTED].</s>"]
    assert not any(KEY in tokenizer.decode(example["input_ids"]) for example in examples)
    assert [example.get("redacted") for example in examples] == [["github-pat"], None, *[["github-pat"]] * 2]
    assert project.manifest("training_set")["metrics"]["rows_redacted"] == 3
    assert any(line.startswith("3 rows hold a credential") for line in project.log)
    shown = project.command("inspect")
    assert "data/a.jsonl, row 4: github-pat" in shown
    assert KEY not in shown + "".join(project.log)
    assert KEY.encode() not in stored_bytes(project)
    kept = project.recipe(data={"credentials": "keep"}).examples()
    assert trained_text(tokenizer, kept[0]) == [f"It is {KEY}.</s>"]


def test_a_flagged_part_stays_flagged_when_the_text_before_it_shrinks(project):
    parts = [{"text": f"{KEY} is it."}, {"text": " Hush.", "train": False}, {"text": " Bye."}]
    turns = [{"role": "user", "content": "Key?"}, {"role": "assistant", "content": parts}]
    project.write("data/a.jsonl", [{"messages": turns}])
    assert trained_text(tiny.tokenizer(), *project.recipe().examples()) == ["[REDACTED] is it.", " Bye.</s>"]


def test_a_bad_row_does_not_show_its_credential(project):
    bad = [
        {"prompt": "x" * 1960 + f" {KEY}", "completion": ""},
        {"messages": [{"role": KEY[:3], "content": KEY}]},
    ]
    project.write(
        "data/a.jsonl", [*bad, {"prompt": "a", "completion": "b", "sample_weight": KEY}, {"text": "c"}]
    )
    with pytest.raises(UserError) as refusal:
        project.recipe().examples()
    assert len(project.recipe(data={"allow_bad_rows": 0.75}).removed()) == 3
    assert KEY[:16].encode() not in stored_bytes(project) + str(refusal.value).encode()


def test_a_teacher_neither_gets_a_credential_nor_teaches_one(project):
    project.write("data/a.jsonl", [{"prompt": f"Is {KEY} good?"}, {"prompt": "Another?"}, {"prompt": "Cut?"}])
    with ChatServer(
        lambda asked: completion(f"Use {KEY}.", "length" if "Cut" in asked else "stop")
    ) as server:
        examples = project.recipe(
            data={"sources": [{"path": "data", "answered_by": server.model}]}
        ).examples()
        assert set(server.asked()) == {"Another?", "Cut?", "Is [REDACTED] good?"}
    assert [trained_text(tiny.tokenizer(), example) for example in examples] == [["Use [REDACTED].</s>"]] * 2
    assert project.manifest("training_set")["metrics"]["rows_redacted"] == 2
    assert KEY.encode() not in stored_bytes(project)
