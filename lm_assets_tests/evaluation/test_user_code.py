"""The project's own modules are part of a format, a reward or a metric that imports them."""

import inspect
import shutil
import sys

import pytest

from lm_assets.data.records.user_code import load_function, read_code
from lm_assets.errors import UserError
from lm_assets_tests.training.sampled import GRPO, prompted

VALUE = "VALUE = 1\n"
BOX = "import dataclasses\n@dataclasses.dataclass\nclass Box:\n    size: 'int' = VALUE"


def loaded(project, name="own/main.py:value"):
    return load_function("key", name, read_code("key", project.path, name))


@pytest.mark.parametrize(
    ("main", "files"),
    [
        ("import helper\ndef value(): return helper.VALUE", {"helper.py": VALUE}),
        ("def value():\n    from helper import VALUE\n    return VALUE", {"own/helper.py": VALUE}),
        ("from first import *\ndef value(): return VALUE", {"first.py": "from b import *", "b.py": VALUE}),
        ("import lib.deep.b\ndef value(): return lib.deep.b.VALUE", {"lib/deep/b.py": VALUE}),
        ("import lib.b as b\ndef value(): return b.VALUE", {"src/lib/b.py": VALUE}),
        (
            "from lib import deep\ndef value(): return deep.VALUE",
            {"lib/__init__.py": "", "lib/deep/__init__.py": "from ..b import VALUE", "lib/b.py": VALUE},
        ),
        ("from . import b\ndef value(): return b.VALUE", {"own/b.py": VALUE}),
        ("from ..b import VALUE\ndef value(): return VALUE", {"b.py": VALUE}),
        ("import a\ndef value(): return a.b.VALUE", {"a.py": "import b", "b.py": "import a\n" + VALUE}),
        ("import importlib.util\ndef value(): return importlib.import_module('b').VALUE", {"b.py": VALUE}),
        (
            "import sys\nsys.path.append('far' + '')\nimport b\ndef value(): return b.VALUE",
            {"far/b.py": VALUE},
        ),
        (
            "import pickle, b\ndef value(): return pickle.loads(pickle.dumps(b.Box())).size",
            {"b.py": VALUE + BOX},
        ),
    ],
)
def test_an_imported_module_travels_with_the_function_and_two_versions_stay_apart(
    project, monkeypatch, main, files
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    project.write("own/main.py", main)
    codes = []
    for number in "12":
        for name, source in files.items():
            project.write(name, source.replace("= 1", f"= {number}"))
        codes.append(read_code("key", project.path, "own/main.py:value"))
    shutil.rmtree(project.path)
    first, second = (load_function("key", "own/main.py:value", code) for code in codes)
    assert [second(), first(), second()] == [2, 1, 2]


def test_a_file_that_imports_only_libraries_is_its_own_text_whatever_lies_beside_it(project):
    source = "import math, numpy\nfrom yaml import safe_load\ndef value(): return math.floor(numpy.pi)"
    for name in ("own/yaml.py", "own/math.py", "numpy/log.txt", "unused.py"):
        project.write(name, source)
    assert read_code("key", project.path, "own/yaml.py:value") == source
    assert loaded(project, "own/yaml.py:value")() == 3


@pytest.mark.parametrize(
    ("helper", "shown"),
    [("\nVALUE = 1 / 0", 'File "helper.py", line 2, in <module>\n    VALUE = 1 / 0'), ("def (", "line 1")],
)
def test_a_module_that_fails_on_import_is_shown_with_its_line(project, helper, shown):
    project.write("own/main.py", "import helper")
    project.write("helper.py", helper)
    with pytest.raises(UserError, match=r"own/main\.py fails on import") as raised:
        loaded(project)
    assert shown in str(raised.value) and "helper.py" in str(raised.value)
    assert "lm_assets" not in str(raised.value) and "importlib" not in str(raised.value)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_editing_a_helper_rebuilds_what_its_format_reward_or_metric_made(project, in_process):
    source = {"path": "data", "format": "shape.py:row"}
    entry = {"metric": "score.py:size", "max_new_tokens": 2}
    data, objective = {"sources": [source], "validation": 2}, GRPO | {"rewards": ["reward.py:size"]}
    prompted(project, objective, data=data, train={"steps": 1}, evaluation=entry)
    project.write("shape.py", "from for_shape import VALUE\ndef row(row): return row | {'n': VALUE}")
    for name in ("reward", "score"):
        project.write(f"{name}.py", f"from for_{name} import VALUE\ndef size(*_): return VALUE")
    for name in ("shape", "reward", "score"):
        project.write(f"for_{name}.py", VALUE)
    project.build(asset="evaluation")

    project.write("for_score.py", "VALUE = 2")
    scores = project.build(asset="evaluation").metrics["results"]["validation"]["scores"]
    assert (project.built, scores["size"]["trained"]["value"]) == (["evaluation"], 2)
    project.write("for_reward.py", "VALUE = 3")
    assert list(project.to_build()) == ["lora_adapter"]
    assert project.build().metrics["val_reward"] == 3
    project.write("for_shape.py", "VALUE = 4")
    assert "raw_corpus[data/prompts.jsonl]" in project.to_build()


def test_libraries_can_still_inspect_the_stack_once_a_function_is_loaded():
    assert load_function("key", "own.py:value", "def value(): return 7")() == 7
    assert inspect.getmodule(compile("0", "no_such_file.py", "eval")) is None
