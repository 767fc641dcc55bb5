"""Which files a source stands for, and what is said of the others."""

import glob
import json
import os
import random

import datasets
import pytest

from lm_assets.data.readers import folders, splits
from lm_assets.data.readers.sources import files_of, find_sources, source_files, source_notices
from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe
from lm_assets.recipe.schema import Source

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/first.jsonl}
  - {split: test, path: en/second.jsonl}
- config_name: fr
  data_files: fr/*.jsonl
---
"""
CARDED = ["en/first.jsonl", "en/second.jsonl", "fr/first.jsonl"]


def fill(project, names, folder="data"):
    for name in names:
        project.write(f"{folder}/{name}", [{"text": name}])


def found(project, *sources, **keys):
    """The files, by their names below `data`, and the log."""
    project.recipe(data={"sources": list(sources or ["data"]), **keys})
    entries = find_sources(project.path, load_recipe(project.path, "default").data)
    names = [file.name.removeprefix("data/") for file in source_files(entries)]
    return names, "\n".join(source_notices(entries))


@pytest.mark.parametrize(
    ("trained", "others"),
    [
        (["train.jsonl"], ["test.jsonl"]),
        (["my_train.jsonl", "train-2.jsonl"], ["dev.jsonl", "eval_1.jsonl"]),
        (["train/a.jsonl", "train/b.jsonl"], ["test/a.jsonl", "validation/a.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], ["data/hard-00000-of-00001.jsonl"]),
        (["en/train.jsonl", "fr/train.jsonl"], ["en/test.jsonl"]),
    ],
)
def test_folder_with_named_splits_trains_on_what_load_dataset_calls_train(project, tmp_path, trained, others):
    fill(project, trained + others)
    names, log = found(project)
    rows = datasets.load_dataset(str(project.path / "data"), split="train", cache_dir=str(tmp_path / "cache"))
    assert names == trained == sorted(rows["text"])
    assert all(name in log.partition("leaves out")[2] for name in others)


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), (" \r\n", "utf-8-sig"), ("\r", "utf-16")])
def test_folder_with_a_card_trains_on_its_default_configs_train_split(project, ending, encoding):
    fill(project, CARDED, "data/set [v2]")
    fill(project, ["mine.jsonl"])
    project.write("data/set [v2]/README.md", CARD.replace("\n", ending).encode(encoding))
    names, log = found(project)
    assert names == ["mine.jsonl", "set [v2]/en/first.jsonl"]
    assert "en/second.jsonl (the test split)" in log
    assert "fr/first.jsonl (not in the config `en`; the others are fr)" in log
    assert [example["source"] for example in project.examples()] == [f"data/{name}" for name in names]


def test_card_with_no_default_must_be_given_a_config_and_one_without_its_files_is_passed_over(project):
    fill(project, CARDED)
    project.write("data/README.md", CARD.replace("  default: true\n", ""))
    with pytest.raises(UserError, match=r"no default config; name one of en, fr.*dataset: data, config: en"):
        found(project)
    assert found(project, {"dataset": "data", "config": "fr"})[0] == ["fr/first.jsonl"]
    project.write("data/README.md", CARD.replace("en/first", "gone"))
    names, log = found(project)
    assert (names, "not by the card" in log) == (CARDED, True)


@pytest.mark.parametrize(
    "names",
    [
        ["a.jsonl", "b.csv", "notes.txt", "requirements.txt", "sub/c.md"],
        ["extra.jsonl", "train.jsonl"],
        ["contest.jsonl", "restraint.jsonl"],
        ["a.jsonl", "test.jsonl"],
    ],
)
def test_ordinary_folder_gives_every_data_file_and_no_stray_document(project, names):
    strays = ["clean.py", "index.html", "logo.png", "README.md", ".old.jsonl"]
    fill(project, [*names, *strays, ".git/a.json"])
    for source in ("data", "data/*", "data/**"):
        files, log = found(project, source)
        assert files == names
    _, log = found(project)
    assert all(name in log for name in [*strays, ".git/"])
    assert ("named like a held-out split" in log) == ("test.jsonl" in names)


def test_a_few_titles_among_many_texts_are_not_taken_for_splits(project):
    fill(project, titles := ["a.txt", "b.txt", "c.txt", "strength training.txt", "the test match.txt"])
    names, log = found(project)
    assert names == titles
    assert "the test match.txt (named like a held-out split" in log


def test_files_that_are_named_or_in_no_split_are_kept(project):
    everything = ["extra.jsonl", "test.jsonl", "train.jsonl"]
    fill(project, everything)
    assert found(project)[0] == ["extra.jsonl", "train.jsonl"]
    assert found(project, "data/test.jsonl") == (["test.jsonl"], "")
    assert found(project, validation=["data/test.jsonl"]) == (
        ["extra.jsonl", "train.jsonl", "test.jsonl"],
        "",
    )
    names, log = found(project, "data/*.jsonl")
    assert (names, "reads test.jsonl" in log.replace("data/test", "test")) == (everything, True)
    assert len(files_of(project.path, Source("data"), "data.exclude")) == 3


def test_splits_are_found_inside_a_folder_whose_own_name_is_a_split(project):
    fill(project, ["training_data/train.jsonl", "training_data/test.jsonl"])
    assert found(project)[0] == ["training_data/train.jsonl"]


def test_folder_in_object_storage_follows_the_same_rules(project):
    fill(project, [*CARDED, ".cache/a.jsonl"], "carded")
    fill(project, ["a.jsonl", "test/b.jsonl"], "plain")
    project.write("carded/README.md", CARD)
    url = f"file://{project.path}"
    names, log = found(project, f"{url}/carded", f"{url}/plain")
    assert names == [
        f"{url}/{name}" for name in ("carded/en/first.jsonl", "plain/a.jsonl", "plain/test/b.jsonl")
    ]
    assert all(part in log for part in (".cache/", "(the test split)", "test/b.jsonl (named like a held-out"))
    assert len(found(project, f"{url}/carded/*/*.jsonl")[0]) == 3


def test_dataset_serves_every_key_and_the_log_says_what_is_left_out(project):
    for split in ("train", "validation", "test"):
        project.write(f"data/{split}.jsonl", [{"question": f"{split}?", "answer": "Yes."}])
    project.write("data/logo.png", "")
    named = [{"dataset": "data"}]
    project.recipe(data={"sources": named, "validation": named}, evaluation=[{"source": named[0]}])
    assert [(example["source"], example["split"]) for example in project.examples()] == [
        ("data/train.jsonl", "train"),
        ("data/validation.jsonl", "validation"),
    ]
    assert any("logo.png (in no split)" in line and "test.jsonl (the test" in line for line in project.log)
    (entry,) = load_recipe(project.path, "default").evaluation
    assert entry.label == "data"
    assert [file.name for file in files_of(project.path, entry.source, "evaluation")] == ["data/test.jsonl"]


def test_folders_answer_is_kept_until_its_names_change(project, monkeypatch):
    fill(project, ["train.jsonl", "test.jsonl"])
    project.recipe().to_build()
    assert not (project.path / ".lm_assets").exists()
    project.examples()
    assert found(project)[0] == ["train.jsonl"]
    with monkeypatch.context() as patch:
        patch.setattr(splits, "splits_by_name", None)
        assert found(project)[0] == ["train.jsonl"]
    fill(project, ["dev.jsonl"])
    assert found(project)[0] == ["train.jsonl"]


def test_saved_dataset_gives_its_train_split_or_the_one_named(project):
    part = datasets.Dataset.from_list([{"text": "a"}])
    datasets.DatasetDict(train=part, test=part).save_to_disk(project.path / "data")
    names, log = found(project)
    assert (names, "(the test split)" in log) == (["train/data-00000-of-00001.arrow"], True)
    assert found(project, {"dataset": "data", "split": "test"})[0] == ["test/data-00000-of-00001.arrow"]
    with pytest.raises(UserError, match="holds the splits train, test; name one, as in `data/train`"):
        files_of(project.path, Source("data"), "evaluation")


@pytest.mark.parametrize(
    ("beside", "key", "read"),
    [
        ("requirements.txt", None, ["a.py", "b.html"]),
        ("requirements.txt", False, ["requirements.txt"]),
        ("notes.md", None, ["a.py", "b.html", "notes.md"]),
        ("notes.md", False, ["notes.md"]),
        ("rows.jsonl", None, ["rows.jsonl"]),
        ("rows.jsonl", True, ["a.py", "b.html", "rows.jsonl"]),
    ],
)
def test_documents_are_read_where_they_are_what_the_folder_is_for(project, beside, key, read):
    fill(project, everything := ["a.py", "b.html", beside])
    names, log = found(project, {"path": "data"} | ({} if key is None else {"documents": key}))
    assert names == read
    assert all(name in log.partition("leaves out")[2] for name in set(everything) - set(read))
    assert found(project, "data/*.py") == (["a.py"], "")


def test_code_is_never_taken_for_a_split(project):
    fill(project, ["test_model.py", "train.py"])
    assert found(project) == (["test_model.py", "train.py"], "")


@pytest.mark.parametrize("source", ["data", "data/*", "data/**/*.jsonl", "data/*/a.jsonl", "data/more"])
def test_link_to_a_missing_folder_is_an_error(project, source):
    fill(project, ["sub/a.jsonl"])
    (project.path / "data/more").symlink_to("../unmounted")
    with pytest.raises(UserError, match=r"data/more is a link to \.\./unmounted, which is missing"):
        found(project, source)


@pytest.mark.parametrize("source", ["data", "data/**/*.jsonl"])
def test_each_real_folder_is_read_once(project, source):
    fill(project, ["train.jsonl", "sub/b.jsonl"])
    fill(project, ["c.jsonl"], "elsewhere")
    for name, target in {"x": ".", "y": ".", "sub/up": "..", "top": "..", "z": "../elsewhere"}.items():
        (project.path / "data" / name).symlink_to(target)
    assert found(project, source)[0] == ["sub/b.jsonl", "train.jsonl", "z/c.jsonl"]


def test_globs_match_as_pythons_do(project):
    draw = random.Random(0)
    for _ in range(40):
        folder = "/".join(draw.choices(["a", "ab", ".h", "__p", "[b]"], k=draw.randrange(4)))
        project.write(f"data/{folder}/{draw.choice(['x.txt', 'y.csv', '.z.txt'])}", "")
    for _ in range(200):
        parts = draw.choices(["*", "**", "a*", "?", ".h", "[[]b]"], k=draw.randrange(3))
        pattern = "/".join(["data", *parts, draw.choice(["*.txt", "*", "**", "x.txt"])])
        expected = {project.path / name for name in glob.glob(pattern, root_dir=project.path, recursive=True)}
        assert set(folders.matches(project.path, pattern)) == set(filter(os.path.exists, expected)), pattern


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            {"dataset": "data", "split": "train[:100]"},
            "cannot be a slice; write `train`, and set `data.limit`",
        ),
        ({"dataset": "data", "split": "dev"}, "has no split `dev`; name one of train, test"),
        ({"dataset": "data", "config": "de"}, "has no config `de`; name one of en, fr"),
        ({"dataset": "data", "revision": "v1"}, "`revision` applies to a Hub dataset"),
        ({"dataset": "./gone"}, "there is no folder"),
        ({"dataset": "data", "path": "other"}, "cannot be combined with `path`"),
        ({"path": "data", "split": "test"}, "split: applies only to a `dataset`"),
        ({"weight": 2}, "path: is required"),
        ({"path": "data", "documents": True}, "`documents` applies only to"),
        ("us/set", r"For a Hub dataset, write `\{dataset: us/set\}`"),
    ],
    ids=str,
)
def test_bad_source_is_given_its_fix(project, source, message):
    fill(project, CARDED)
    project.write("data/README.md", CARD)
    with pytest.raises(UserError, match=message):
        found(project, source)


def test_weight_may_be_a_percentage_above_one(project):
    project.recipe(data={"sources": [{"path": "data", "weight": "150%"}]})
    assert load_recipe(project.path, "default").data.sources[0].weight == 1.5


@pytest.mark.parametrize("options", [{}, {"sample_by": "paragraph"}, {"keep_linebreaks": True}])
def test_cards_options_are_applied_or_refused(project, tmp_path, options):
    project.write("data/a.txt", "one\ntwo\n\nthree")
    config = {"config_name": "default", "data_files": "a.txt"} | options
    project.write("data/README.md", f"---\nconfigs: [{json.dumps(config)}]\n---\n")
    project.recipe(data={"sources": [{"dataset": "data"}]})
    if "keep_linebreaks" in options:
        with pytest.raises(UserError, match="sets `keep_linebreaks`, which is not applied"):
            project.examples()
        return
    rows = datasets.load_dataset(str(project.path / "data"), split="train", cache_dir=str(tmp_path / "cache"))
    assert len(project.examples()) == len([text for text in rows["text"] if text]) == (2 if options else 3)
