"""Reports in Chromium, with no network, on a laptop's screen and a phone's."""

from collections import Counter
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from lm_assets_tests.agents import vault
from lm_assets_tests.chat_server import ChatServer
from lm_assets_tests.defs.ui import chromium
from lm_assets_tests.evaluation.scripted import say
from lm_assets_tests.project import ORDERS, Project
from lm_assets_tests.releases.frozen import delete_sources, models, unpack
from lm_assets_tests.report.pages import MARKUP, QUICK, report

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_process")]


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@contextmanager
def opened(browser, path, width=390):
    """The page must ask for nothing, log no error, and need no scrolling sideways."""
    with browser.new_context(viewport={"width": width, "height": 900}, offline=True) as context:
        page, faults, requests = context.new_page(), [], []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert faults == []
        expect(page.locator(".plot svg").first).to_be_visible()
        yield page
        assert (faults, requests) == ([], [path.as_uri()])
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not any(word in page.inner_text("main") for word in ("undefined", "NaN", "[object"))


def rows_shown(answers):
    return [int(text.rpartition(" ")[2]) for text in answers.locator(".card header").all_inner_texts()]


@pytest.mark.parametrize("width", [1440, 390])
def test_answers_are_searched_and_filtered_and_markup_stays_text(browser, labelled, width):
    old, new = labelled.rows.values()
    with opened(browser, report(labelled, "brief", "default"), width) as page:
        answers = page.locator(".answers")
        assert answers.locator(".question .text").all_text_contents()[: len(MARKUP)] == MARKUP
        assert page.locator("main img, main script").count() == 0
        assert page.title().startswith("brief · default")
        answers.get_by_role("button", name="Next").click()
        assert rows_shown(answers) == list(range(11, 21))

        gains = [b["trained"]["right"] - a["trained"]["right"] for a, b in zip(old, new, strict=True)]
        kept = {
            "Wrong": [row["row"] for row in new if not row["trained"]["right"]],
            "Worse": [row for row, gain in enumerate(gains, 1) if gain < 0],
            "Better": [row for row, gain in enumerate(gains, 1) if gain > 0],
            "All": [row["row"] for row in new],
        }
        for name, rows in kept.items():
            answers.get_by_role("button", name=f"{name} {len(rows)}", exact=True).click()
            assert rows_shown(answers) == rows[:10]

        answers.get_by_label("Search").fill("<IMG src=x")
        assert (rows_shown(answers), answers.locator("mark").all_inner_texts()) == ([2], ["<img src=x"])
        answers.get_by_label("Search").fill("")
        answers.get_by_label("Label").select_option(label="__proto__")
        assert rows_shown(answers) == [row["row"] for row in new if row["reference"] == "__proto__"]

        pairs = [(row["reference"], row["trained"]["answer"]) for row in new]
        expect(page.locator(".cells button")).to_have_count(len(set(pairs)))
        for pair, count in Counter(pairs).items():
            page.locator(".cells").get_by_label(f"{pair[0]} → {pair[1]}: {count} of").click()
            assert rows_shown(answers) == [row for row, own in enumerate(pairs, 1) if own == pair][:10]

        page.get_by_label("Model", exact=True).select_option(label="brief")
        wrong = sum(not row["trained"]["right"] for row in old)
        expect(answers.get_by_role("button", name=f"Wrong {wrong}", exact=True)).to_be_visible()
        for heading in ("Settings that differ", "Differences", "Calibration", "Suspects"):
            expect(page.get_by_role("heading", name=heading)).to_be_visible()


def test_the_policy_stops_a_script_that_is_not_the_reports(browser, labelled, tmp_path):
    text = report(labelled, "default").read_text()
    (path := tmp_path / "a.html").write_text(
        text.replace("</body>", "<script>document.title = 'ran'</script>")
    )
    with browser.new_context(offline=True) as context:
        (page := context.new_page()).goto(path.as_uri())
        assert page.title().startswith("default")


def test_every_metric_is_drawn(browser, project, monkeypatch):
    call = {"function": {"name": "brew", "arguments": {"cups": 2}}}
    turns = [{"role": "user", "content": "Tea"}, {"role": "assistant", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "ok"}, {"role": "user", "content": "Hi"}]
    files = {
        "loss": ORDERS[-3:],
        "exact_match": ORDERS[-3:],
        "rouge_l": ORDERS[-3:],
        "judge": ORDERS[-1:],
        "own.py:length": ORDERS[-3:],
        "json": [{"prompt": "Cups?", "completion": {"cups": 2, "milk": None}}],
        "tool_calls": [{"messages": [*turns, {"role": "assistant", "content": "Hello"}]}],
        "multiple_choice": [{"question": "Which?", "choices": ["tea", "ale"], "answer": "tea"}],
        "preference": [{"prompt": "Which?", "chosen": "tea", "rejected": "ale"}],
    }
    project.write(
        "own.py", "def length(messages, answer, row):\n    return {'size': len(answer), '1': 0.5}\n"
    )
    entries = [{"source": f"e{at}.jsonl", "metric": metric} for at, metric in enumerate(files)]
    for entry in entries:
        project.write(entry["source"], files[entry["metric"]])
    say(monkeypatch, project.model, {"Cups?": '{"cups": 3}'})
    with ChatServer(lambda prompt: "Verdict: A") as server:
        entries[3]["judge"] = server.model
        project.recipe(**QUICK, data={"limit": 24, "validation": 4}, evaluation=entries)
        project.build(asset="evaluation")
    with opened(browser, report(project, "default")) as page:
        expect(page.locator(".answers")).to_have_count(len(files))
        expect(page.locator(".answers").first).to_contain_text(ORDERS[-1]["completion"])
        page.get_by_role("button", name="cups", exact=True).click()
        expect(page.locator("section", has_text="cups is wrong")).to_contain_text("Fails: field cups")


def test_every_objective_and_a_sweep_of_a_release_are_drawn_without_their_recipes(browser, tmp_path):
    project = unpack("5b652e7_v2", tmp_path)
    project.command("status")
    delete_sources(project)
    for refs in ([], ["race"], *([name] for name in ("default", "full", "dpo", "grpo", "taught"))):
        with opened(browser, report(project, *refs)) as page:
            if not refs:
                expect(page.locator(".legend button")).to_have_count(len(models(project)))
            if refs == ["race"]:
                expect(page.get_by_text("dropped at step").first).to_be_visible()


def test_an_agents_whole_trajectories_are_shown_and_searched(browser, tmp_path, monkeypatch):
    project = Project(tmp_path / "project", vault.save_model(tmp_path / "base"))
    vault.script(monkeypatch, project.model, vault.expert)
    source = vault.VAULT.replace('"Open."', repr(f"Open. {MARKUP[1]}"))
    project.write("test.jsonl", [{"prompt": "Open the vault.", "code": code} for code in (41, 42)])
    scored = [{"source": "test.jsonl", "metric": "environment"}]
    vault.with_vault(project, source, evaluation=scored).build(asset="evaluation")
    with opened(browser, report(project, "default")) as page:
        answers = page.locator(".answers")
        answers.get_by_label("Search").fill("it is 42")
        assert rows_shown(answers) == [2]
        turns = answers.locator(".trajectory").last.locator(".text").all_text_contents()
        assert turns[2::2] == ["It is 42.", f"Open. {MARKUP[1]}"] and "unlock" in turns[3]
        assert page.locator("main img").count() == 0
        expect(page.get_by_text("Answered: 2, and 2 of the base's")).to_be_visible()
