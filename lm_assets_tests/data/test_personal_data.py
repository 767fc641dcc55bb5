"""Personal data is counted, and masked on request. The numbers here are published examples."""

import json

import pyarrow as pa
import pytest

from lm_assets.data.corpus import SCHEMA
from lm_assets.data.records.record import Record
from lm_assets.data.redaction.personal_data import PersonalData, rows_with_personal_data
from lm_assets.data.redaction.redactor import Redactor
from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.chat_server import ChatServer, completion
from lm_assets_tests.data.test_credentials import stored_bytes
from lm_assets_tests.project import trained_text

MASK = Redactor((PersonalData(),))
WRITTEN = {
    "email": ["ann@example.com", "Ann.O'Neil+bills@mail.example.co.uk", "josé_1@bücher.example"],
    "phone": [
        *("+14155552671", "+1 (415) 555-2671", "(415) 555-2671", "415-555-2671", "415.555.2671"),
        *("415 555 2671", "1-800-555-0199", "+44 (0)20 7946 0958", "0044 20 7946 0958", "020 7946 0958"),
        *(
            "(020) 7946 0958",
            "07700 900123",
            "030/901820",
            "+49 30 901820",
            "01 23 45 67 89",
            "01.23.45.67.89",
        ),
        *("98765 43210", "138 0013 8000", "(11) 91234-5678", "8 (912) 345-67-89", "(+34) 612 345 678"),
        *("+33\u00a01\u00a023\u00a045\u00a067\u00a089", "415\u2011555\u20112671"),
        "090-1234-5678".translate({code: code + 0xFEE0 for code in range(45, 58)}),
    ],
    "card": [
        *("4111111111111111", "4111 1111 1111 1111", "5555-5555-5555-4444", "3782 822463 10005"),
        *("378282246310005", "2223 0031 2200 3222", "6205500000000000004", "3056 930902 5904"),
    ],
    "iban": [
        *("DE89370400440532013000", "DE89 3704 0044 0532 0130 00", "gb82 west 1234 5698 7654 32"),
        *("NL91-ABNA-0417-1643-00", "FR14 2004 1010 0505 0001 3M02 606", "NO9386011117947"),
        "MT84 MALT 0110 0001 2345 MTLC AST0 01S",
    ],
}
HARMLESS = [
    "She has 1000-300-2000=<<100-300-2000=-2200>>, or $4155552671, or 12 345 678 901, or 250 +100 200 3000.",
    "From 01.02.2020 - 05.02.2020, at 2024-01-15 09:30:00, on 03/04/2021 10:15, in 1990 1991 1992 1993.",
    "Order 4155552671, id 0207-946-0958, ISBN 978-0-306-40615-7, ZIP 02134-1234, at 1700000000123.",
    "0.4111111111111111 or 3.14159265358979, on 192.168.100.200, as 123e4567-e89b-12d3-a456-426614174000.",
    "4111 1111 1111 1112 and DE89 3704 0044 0532 0130 01 have the wrong check digits.",
    "git@github.com:a/b, https://bob:pw@example.com, logo@2x.png, react@18.2.0, 3 @ 4.50, a @-@ b, @ann.lee",
    "The phone maker sold 1500000000 of them. Draw 11 02 03 14 25 36 47 08.",
]


def counted(text):
    """As a corpus is searched: screened first, and as JSON."""
    records = [Record(text), Record(messages=[{"role": "user", "content": text}])]
    rows = [{"row": row, **record.stored()} for row, record in enumerate(records)]
    return [entry["kinds"] for entry in rows_with_personal_data(pa.RecordBatch.from_pylist(rows, SCHEMA))]


@pytest.mark.parametrize(("kind", "value"), [(kind, value) for kind in WRITTEN for value in WRITTEN[kind]])
def test_a_value_is_found_as_people_write_it(kind, value):
    for around in (
        "~",
        "Use ~.",
        "(~), then",
        "これは~です",
        "a\n~\nb",
        "~ or ~",
        "On 12/03/2024 ~ is it",
        "<~>",
    ):
        text, masked = around.replace("~", value), around.replace("~", f"[{kind.upper()}]")
        assert MASK.text(text) == masked
        assert json.loads(MASK.text(json.dumps({"a": text}))) == {"a": masked}
        assert counted(text) == [[kind]] * 2


@pytest.mark.parametrize("text", HARMLESS, ids=range(len(HARMLESS)))
def test_sums_dates_and_ids_stay(text):
    assert MASK.text(text) == text
    assert not counted(text)


def test_numbers_beside_others_and_plain_digits_are_told_by_what_is_around_them():
    assert MASK.text("4111 1111 1111 1111 123 12/29, 415-555-2671 415-555-2672 24 hours") == (
        "[CARD] 123 12/29, [PHONE] [PHONE] 24 hours"
    )
    assert MASK.text("My number is 07400123456, for parcel 4155552671") == (
        "My number is [PHONE], for parcel 4155552671"
    )
    answer = '{"to": 4155552671, "cards": [4111111111111111, 7], "note": "paid: 4111111111111111, ok"}'
    call = {"function": {"name": "save", "arguments": {"phone": 2025550143, "seats": 2}}}
    turns = [
        {"role": "user", "content": "It is (415) 555-2671."},
        {"role": "assistant", "content": answer, "tool_calls": [call]},
    ]
    reply = MASK.record(Record(messages=turns))[0].messages[1]
    assert json.loads(reply["content"]) == {
        "to": "[PHONE]",
        "cards": ["[CARD]", 7],
        "note": "paid: [CARD], ok",
    }
    assert reply["tool_calls"][0]["function"]["arguments"] == {"phone": "[PHONE]", "seats": 2}


def test_rows_are_counted_and_named_and_only_the_listed_kinds_are_masked(project):
    answers = ["Write to ann@example.com or 415-555-2671.", "Nothing.", "It is 4111 1111 1111 1111."]
    project.write("data/a.jsonl", [{"prompt": f"{n}?", "completion": text} for n, text in enumerate(answers)])

    def check():
        kind, metrics = project.graph().kinds["training_set"], project.manifest("training_set")["metrics"]
        assert not kind.checks_block
        return next(
            c for c in kind.check_results(project.graph().recipe, metrics) if c.check == "personal_data"
        )

    examples = project.recipe().examples()
    assert trained_text(tiny.tokenizer(), examples[0]) == [f"{answers[0]}</s>"]
    assert [example.get("personal_data") for example in examples] == [["email", "phone"], None, ["card"]]
    assert not check().passed
    assert check().figures == {"rows": 2, "share": 2 / 3, "email": 1, "phone": 1, "card": 1}
    (line,) = (line for line in project.log if "personal data" in line)
    assert "data/a.jsonl row 1, data/a.jsonl row 3. `data.redact: [email, phone, card]`" in line
    shown = project.command("inspect", "--limit", "0")
    assert "data/a.jsonl, row 1: email, phone" in shown
    assert not any(value in shown + "".join(project.log) for value in ("ann@", "555-2671", "4111 "))

    examples = project.recipe(data={"redact": ["email", "card"]}).examples()
    assert trained_text(tiny.tokenizer(), examples[0]) == ["Write to [EMAIL] or 415-555-2671.</s>"]
    assert check().figures == {"rows": 1, "share": 1 / 3, "phone": 1}
    assert not any("credential" in line for line in project.log)


def test_teachers_test_rows_and_bad_rows_are_masked_too(project):
    rows = [
        {"prompt": "Is ann@example.com right?"},
        {"prompt": "Ask bob@example.com."},
        {"x": "cy@example.com"},
    ]
    project.write("data/a.jsonl", rows)
    project.write("test.jsonl", [rows[1] | {"completion": "No."}])
    with ChatServer(lambda asked: completion("Try dee@example.com or 415-555-2671.")) as server:
        source = {"path": "data", "answered_by": server.model}
        data = {"sources": [source], "redact": ["email"], "allow_bad_rows": 0.5}
        (example,) = project.recipe(
            data=data, evaluation=[{"source": "test.jsonl", "metric": "f1"}]
        ).examples()
        assert set(server.asked()) == {"Is [EMAIL] right?", "Ask [EMAIL]."}
    assert trained_text(tiny.tokenizer(), example) == ["Try [EMAIL] or 415-555-2671.</s>"]
    assert example["personal_data"] == ["phone"]
    assert b"@example.com" not in stored_bytes(project)


def test_a_masked_answer_must_still_fit_the_output(project):
    project.write(
        "data/a.jsonl", [{"prompt": "From ann@example.com", "completion": {"to": "ann@example.com"}}]
    )

    def examples(field):
        project.write("schema.json", json.dumps({"type": "object", "properties": {"to": field}}))
        return project.recipe(data={"redact": ["email"]}, output={"schema": "schema.json"}).examples()

    assert trained_text(tiny.tokenizer(), *examples({"type": "string"})) == ['{"to": "[EMAIL]"}</s>']
    with pytest.raises(UserError, match=r"a.jsonl, row 1: once it is masked.*take `email` out of"):
        examples({"type": "string", "format": "email"})
    project.write("data/a.jsonl", [{"prompt": "A bill", "completion": "billing@example.com"}])
    with pytest.raises(UserError, match="its label would be masked"):
        project.recipe(data={"redact": ["email"]}, output={"labels": True}).examples()
