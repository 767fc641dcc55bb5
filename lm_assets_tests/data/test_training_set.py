import tempfile
from itertools import accumulate, chain, permutations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_assets.assets.data.training_set import tokens_per_source
from lm_assets.data import corpus, parallel
from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.indexing import write_index
from lm_assets.data.dataset.lengths import Lengths
from lm_assets.data.dataset.selection import Member
from lm_assets.data.tokenizing import shards
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Data
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS, Project

PROSE = [" ".join(f"w{n}x{i}" for i in range(60)) for n in range(5)]


def packed(files, length, **options):
    """The examples made from these files of documents, as lists of segments."""
    with tempfile.TemporaryDirectory() as scratch:
        members = []
        for number, documents in enumerate(files):
            (folder := Path(scratch) / str(number)).mkdir()
            rows = list(range(len(documents)))
            ids, lengths = np.concatenate(documents).astype(np.uint32), np.int32(list(map(len, documents)))
            with pa.ipc.new_file(folder / shards.TOKENS, shards.SCHEMA) as out:
                out.write_batch(shards.shard_batch(rows, rows, [False] * len(rows), lengths, ids, ids >= 0))
            members.append(Member(str(number), folder, folder, "train", 1, False))
        data = Data((), validation=0, **options)
        order = write_index(members, data, Lengths(length), Path(scratch), print)["order"]
        examples = Examples(
            Path(scratch), [members[at].shard for at in order], "train", length, data.attention
        )
        return [[segment.ids.tolist() for segment in example] for example in examples]


def test_blocks_keep_the_overflow():
    assert packed([[[1, 2, 3, 4], [5, 6]]], 3) == [[[1, 2, 3]], [[4], [5, 6]]]
    assert packed([[[1, 2, 3, 4], [5, 6, 7]]], 3, attention="block") == [[[1, 2, 3]], [[4, 5, 6]], [[7]]]
    assert packed([[[1, 2, 3, 4], [5, 6]]], 3, packing="windows") == [[[1, 2, 3]], [[5, 6]]]


@given(
    files=st.lists(
        st.lists(st.lists(st.integers(0, 99), min_size=2, max_size=20), min_size=1, max_size=5),
        min_size=1,
        max_size=3,
    ),
    length=st.integers(2, 12),
)
def test_packing_loses_and_adds_nothing_and_reorders_only_files(files, length):
    examples = packed(files, length)
    blocks = [[token for segment in example for token in segment] for example in examples]
    assert all(len(block) == length for block in blocks[:-1])
    cuts = set(np.cumsum([len(segment) for example in examples for segment in example]))
    orders = ([document for file in order for document in file] for order in permutations(files))
    assert any(
        [*chain(*blocks)] == [*chain(*documents)]
        and cuts == {*accumulate(map(len, documents)), *accumulate(map(len, blocks))}
        for documents in orders
    )
    assert packed(files[::-1], length) == examples


def test_document_ends_in_the_tokenizers_own_eos_even_where_that_is_0(project):
    project.write("data/a.jsonl", [{"text": " two  spaces\r\n"}])
    ids = tiny.tokenizer().encode(" two  spaces\r\n")
    (example,) = project.recipe().examples()
    assert example["input_ids"] == [*ids, 0]
    assert all(example["loss_mask"])
    assert project.recipe(data={"bos": "always", "separator": "<|im_end|>"}).examples()[0]["input_ids"] == [
        1,
        *ids,
        3,
    ]


def test_overlong_conversations_follow_the_policy(project):
    rows = [
        {"prompt": "a", "completion": "b"},
        {"prompt": "a", "completion": PROSE[0]},
        {"prompt": PROSE[0], "completion": "b"},
    ]
    project.write("data/a.jsonl", rows)
    found = project.recipe(data={"max_length": 32}).examples()
    metrics = project.manifest("training_set")["metrics"]
    assert [(e["row"], len(e["input_ids"]) == 32) for e in found] == [(1, False), (2, True)]
    assert (metrics["train_examples"], metrics["rows_truncated"], metrics["rows_removed"]["no_target"]) == (
        2,
        1,
        1,
    )
    assert metrics["trained_tokens"] == sum(sum(e["loss_mask"]) for e in found)
    assert [e["row"] for e in project.recipe(data={"max_length": 32, "overlong": "drop"}).removed()] == [2, 3]
    with pytest.raises(UserError, match=r"a\.jsonl, row 2: has \d+ tokens"):
        project.recipe(data={"max_length": 32, "overlong": "error"}).examples()
    project.write("data/a.jsonl", rows[2:])
    with pytest.raises(UserError, match=r"No rows are left.*no token to train on"):
        project.recipe(data={"max_length": 32}).examples()


def test_adding_a_file_moves_no_example_across_the_split(project):
    project.write("data/b.jsonl", ORDERS[:300])
    before = project.recipe(data={"validation": 0.2}).examples()
    project.write("data/a.jsonl", ORDERS[300:])
    assert project.examples()[100:] == before
    assert 40 < sum(e["split"] == "validation" for e in before) < 80
    assert sum(e["split"] == "validation" for e in project.recipe(data={"validation": 7}).examples()) == 7


def test_validation_file_is_not_trained_on_and_neither_are_its_copies(project):
    project.write("data/a.jsonl", ORDERS[:5] + ORDERS[:1])
    project.write("data/held.jsonl", ORDERS[4:7])
    data = {"validation": ["data/held.jsonl"]}
    metrics = project.recipe(data=data).build(asset="training_set").metrics
    assert [
        metrics[key] for key in ("train_rows", "validation_rows", "validation_overlap", "duplicates_kept")
    ] == [5, 3, 0, 1]
    assert [entry["reason"] for entry in project.removed()] == ["its prompt is in a validation file"]
    removed = project.recipe(data=data | {"deduplicate": "exact"}).removed()
    assert [(entry["source"], entry["row"]) for entry in removed] == [
        ("data/a.jsonl", 5),
        ("data/a.jsonl", 6),
    ]


def test_near_duplicates_are_removed_across_files(project):
    project.write("data/a.jsonl", [{"text": text} for text in PROSE])
    half = " ".join(PROSE[1].split()[:30] + PROSE[2].split()[:30])
    project.write(
        "data/b.jsonl", [{"text": PROSE[0].upper().replace("W0X59", "other") + "!"}, {"text": half}]
    )
    assert project.recipe(data={"deduplicate": "exact"}).removed() == []
    assert [(e["row"], e["reason"]) for e in project.recipe(data={"deduplicate": "near"}).removed()] == [
        (1, "nearly repeats another record")
    ]


def test_rows_that_overlap_an_evaluation_set_are_removed(project):
    words = PROSE[0].split()
    rows = [{"text": "Intro: " + ", ".join(words[5:18])}, {"text": " ".join(words[5:17])}]
    project.write(
        "data/a.jsonl",
        [*rows, {"prompt": "two plus TWO", "completion": "x"}, {"prompt": "Sure?", "completion": "Yes"}],
    )
    project.write(
        "test.jsonl", [{"question": PROSE[0], "answer": "Yes"}, {"question": "Two plus two?", "answer": "4"}]
    )
    project.recipe(data={"exclude": ["test.jsonl"]})
    assert [entry["row"] for entry in project.removed()] == [1, 3]
    assert [(e["source"], e["row"]) for e in project.examples()] == [("data/a.jsonl", 2), ("data/a.jsonl", 4)]


def test_length_filters(project):
    project.write("data/a.jsonl", [{"text": "~" * length} for length in (2, 3, 5, 6)])
    assert [e["row"] for e in project.recipe(data={"min_tokens": 4, "max_tokens": 6}).examples()] == [2, 3]
    assert ["min_tokens" in entry["reason"] for entry in project.removed()] == [True, False]


def test_weights_repeat_or_sample_their_own_source_in_training_only(project):
    for name, rows in (("a", ORDERS[:100]), ("b", ORDERS[100:])):
        project.write(f"data/{name}.jsonl", rows)
    sources = [{"path": "data/a.jsonl", "weight": 3}, {"path": "data/b.jsonl", "weight": 0.25}]
    held_out = [e for e in project.recipe(data={"validation": 0.1}).examples() if e["split"] == "validation"]
    found = project.recipe(data={"sources": sources, "validation": 0.1}).examples()
    index = project.build(asset="training_set")
    a, b = (
        [len(e["input_ids"]) for e in found if e["split"] == "train" and e["source"] == s["path"]]
        for s in sources
    )
    assert tokens_per_source(project.graph(), index) == {"data/a.jsonl": 3 * sum(a), "data/b.jsonl": sum(b)}
    assert index.metrics["train_examples"] == 3 * len(a) + len(b)
    assert index.metrics["validation_examples"] == len(held_out)
    assert 45 < len(b) < 90


def test_bad_rows_stop_their_own_file_unless_allowed(project):
    project.write("data/bad.jsonl", [*ORDERS[:9], {"prompt": "x"}])
    project.write("data/good.jsonl", ORDERS[9:20])
    with pytest.raises(UserError, match=r"data/bad\.jsonl, row 10: .*\n.*allow_bad_rows"):
        project.recipe().examples()
    assert [name for name in project.to_build() if "[" in name] == [
        "raw_corpus[data/bad.jsonl]",
        "packed_shards[data/bad.jsonl]",
    ]
    with pytest.raises(UserError, match="1 of 10 rows are bad"):
        project.recipe(data={"allow_bad_rows": 0.05}).examples()
    assert len(project.recipe(data={"allow_bad_rows": 0.1}).examples()) == 20
    assert project.manifest("training_set")["metrics"]["rows_rejected"] == 1


@pytest.mark.parametrize("worth", [0, 10_000], ids=["in chunks", "whole files"])
def test_processes_give_the_same_shards_as_one(project, tmp_path, monkeypatch, worth):
    monkeypatch.setattr(corpus, "_CHUNK_ROWS", 400)
    other = Project(tmp_path / "other", project.model)
    for each in (project, other):
        each.write("data/a.jsonl", [{"text": f"line {n}"} if n % 9 else ORDERS[n % 400] for n in range(900)])
        each.write("data/empty.jsonl", "")
        each.write("data/small.jsonl", [{"text": "small"}, *ORDERS[:20]])
    expected = project.recipe().examples()
    monkeypatch.setattr(parallel, "WORTH_PROCESSES", worth)
    assert other.recipe().examples() == expected
    assert [example["row"] for example in expected if example["source"] == "data/a.jsonl"] == list(
        range(1, 901)
    )

    other.write("data/a.jsonl", [{"text": f"row {n}"} for n in range(900)])
    other.write("data/small.jsonl", '{"text": "sound"}\n{"text": "cut\n')
    with pytest.raises(UserError, match=r"data/small\.jsonl.*not valid JSON"):
        other.examples()


def test_each_build_says_that_a_limit_read_only_the_first_rows(project):
    project.write("data/a.jsonl", ORDERS[:5])
    project.write("data/b.jsonl", ORDERS[5:8])
    for limit, said in ((3, 1), (3, 1), (5, 0)):
        project.log.clear()
        project.recipe(data={"limit": limit}).build(asset="training_set")
        assert sum("only the first 3 rows of 1 file were read" in line for line in project.log) == said
