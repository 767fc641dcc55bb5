import re

import pytest
from math_verify import parse, verify

from lm_assets.data.limits import BadRow
from lm_assets.evaluation.answer_rules import RULES
from lm_assets.evaluation.choices import multiple_choice, right_choices
from lm_assets.evaluation.intervals import paired_change, proportion, ratio
from lm_assets.inference.call_syntax import Call
from lm_assets.inference.reply_form import Parts


def right(metric, text, reference):
    expected = RULES[metric].reference(reference)
    assert expected is not None
    return RULES[metric].score(RULES[metric].prediction(text), expected) == 1


@pytest.mark.parametrize("marker", ["#### ", "The answer is: "])
def test_gsm8k_references_are_right_and_are_wrong_when_off_by_one(marker):
    """The solutions are in GSM8K's form, with calculator notes, other numbers, separators and signs."""
    totals = [0, 7, -3, 18, 999, 1_000, -2_125, 1_450_000]
    references = [
        f"Each of 2 boxes is $1.50, so {n - 3}+3=<<{n - 3}+3={n}>>{n}.\nThat is 1/2 of it.\n#### {n:{style}}"
        for n in totals
        for style in ("", ",")
    ]

    def score(offset):
        parts = (reference.rpartition("#### ") for reference in references)
        texts = [f"{steps}{marker}{int(n.replace(',', '')) + offset:,}" for steps, _, n in parts]
        return sum(right("gsm8k", *pair) for pair in zip(texts, references, strict=True))

    assert sum(right("gsm8k", reference, reference) for reference in references) == 16
    assert (score(0), score(1), score(-1)) == (16, 0, 0)


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("The answer is: 2.6", "3", False),
        ("The answer is: 1,234,567 cows", "1234567", True),
        ("The answer is: 1,234,567", "1234", False),
        ("The answer is: 4. The answer is: $5.00.", "5", True),
        ("The answer is: 6/2", "3", True),
        ("The answer is: -$3", "-3", True),
        ("The answer is: 3", "-3", False),
        ("The answer is: 1/0", "1", False),
        ("It is 3", "3", True),
        ("It costs $5 at first, and $18 a day later.", "18", True),
        ("She makes **$18** every 2 days.", "2", False),
        ("The answer is 18, not 17.", "17", False),
        ("The answer is 5 or 6.", "5", False),
        (r"\boxed{5} or \boxed{6}", "6", False),
        ("#### 1.5 million", "1500000", True),
        ("#### 1,5", "15", False),
        ("#### 3/4", "0.75", True),
        ("#### 25%", "25", True),
        ("#### Step 2", "2", False),
        ("#### 1. Add\n4 + 5 = 9\n#### 2. Double\nShe has 18 eggs.", "18", True),
        ("Answer: 3 + 4 = 7. Twice that is 14.", "14", True),
        (r"\boxed{2^3}", "8", True),
        ("所以她有42个。", "42", True),
    ],
)
def test_gsm8k_rule(text, reference, expected):
    assert right("gsm8k", text, f"Steps.\n#### {reference}") == expected


@pytest.mark.parametrize(
    ("answer", "boxed", "expected"),
    [
        (r"$\dfrac12$.", r"\frac{1}{2}", True),
        ("0.5", r"\frac{1}{2}", True),
        ("3/4.\nMore words", r"\tfrac34", True),
        (".25", "0.25", True),
        (r"x = \sqrt3", r"\sqrt{3}", True),
        (r"\left( 1, 2 \right)", "(1,2)", True),
        ("90", r"90^\circ", True),
        ("10%", r"10\%", True),
        ("5", r"5\text{ cm}", True),
        (r"\boxed{\frac{\sqrt{2}}{3}}", r"\frac{\sqrt2}{3}", True),
        (r"\{1,2\}", r"\{1, 2\}", True),
        (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt{2}}{2}", True),
        ("(x+1)^2", "x^2+2x+1", True),
        (r"\{2,1\}", r"\{1, 2\}", True),
        ("12 apples", "12", True),
        ("[1,2)", "(1,2)", False),
        ("2.5", "2", False),
        ("0.0000002", "0.0000001", False),
        ("0.333333", r"\frac13", True),
        ("50%", "0.5", True),
        ("1 1/2", "1", False),
        ("2x", "2", False),
        (r"2\pi", "2", False),
        ("even", r"\text{even}", True),
        (r"\frac{1}{3}", r"\frac{1}{2}", False),
        (r"\text{ odd}", r"\text{ even}", False),
    ],
)
def test_math_rule(answer, boxed, expected):
    reference = rf"At first $\boxed{{7}}$, but then $\boxed{{{boxed}}}$."
    assert right("math", f"So we see. The answer is: {answer}", reference) == expected
    assert not right("math", "I cannot tell.", reference)


@pytest.mark.parametrize(
    "text", [r"So $\boxed{0.75}$.", r"We get $\frac{6}{8}$", "It is 3/4", r"\boxed{1}", r"\boxed{", ""]
)
def test_math_without_a_marker_is_judged_as_math_verify_judges_it(text):
    reference = r"Hence $\boxed{\frac34}$."
    assert right("math", text, reference) == verify(parse(reference), parse(text))


@pytest.mark.parametrize("metric", ["gsm8k", "math"])
def test_working_that_was_cut_off_has_no_answer_unless_one_is_marked(metric):
    rule = RULES[metric]
    expected = rule.expected(Parts(content="#### 12"))
    texts = ("First she has 12 and", "#### 12\nNext I", "12")
    assert [rule.grade(Parts(content=text, cut_off=True), expected)[1] for text in texts] == [0, 1, 1]


@pytest.mark.parametrize("metric", ["exact_match", "f1"])
def test_calls_are_compared_with_calls(metric):
    rule, brew, pour = RULES[metric], Call("brew", {"cups": 1, "tea": "7"}), Call("pour", {})
    expected = rule.expected(Parts("", "At once.", [brew, pour]))
    replies = [
        Parts("Hm.", "", [pour, Call("brew", {"tea": "7", "cups": 1.0})]),
        Parts(calls=[Call("brew", {"cups": True, "tea": "7"}), pour]),
        Parts(calls=[Call("brew", {"cups": 1, "tea": 7}), pour]),
        Parts(calls=[brew]),
        Parts(content="At once."),
        Parts(content=expected.answer),
    ]
    assert [rule.grade(reply, expected)[1] for reply in replies] == [1, 0, 0, 0, 0, 0]
    assert rule.grade(Parts("", "Tea.", [pour]), rule.expected(Parts(content="Tea.")))[1] == 0


def test_intervals_equal_hand_arithmetic():
    assert list(proportion([1] * 8 + [0] * 2).values()) == pytest.approx([0.8, 0.4902, 0.9433], abs=1e-4)
    assert proportion([0] * 10)["high"] == pytest.approx(0.2775, abs=1e-4)
    # The mean of 1, 2 and 6 has a standard error of the root of 7/3.
    assert list(ratio([1, 2, 6], [1, 1, 1]).values()) == pytest.approx([3, 0.0061, 5.9939], abs=1e-4)
    assert ratio([4, 18], [1, 9])["value"] == 2.2
    assert ratio([4], [2]) == {"value": 2, "low": None, "high": None}


def test_interval_of_a_change_of_proportions_stays_within_one():
    # 39 gains in 40 rows have a standard error of 0.025.
    assert list(paired_change([1] * 39 + [0]).values()) == pytest.approx([0.975, 0.926, 1], abs=1e-4)
    assert list(paired_change([-1] * 39 + [0]).values()) == pytest.approx([-0.975, -1, -0.926], abs=1e-4)
    assert paired_change([1, 2, 6])["high"] == pytest.approx(5.9939, abs=1e-4)
    assert paired_change([1]) == {"value": 1, "low": None, "high": None}


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "choices": ["x", "y"], "answer": 1},
        {"question": "Q", "choices": ["x", "y"], "answer": 1.0},
        {"Question": "Q", "Options": '["x", "y"]', "Answer": " b"},
        {"question": "Q", "A": "x", "B": "y", "C": "", "answer": "Y"},
        {"question": "Q", "option a": "x", "option b": "y", "correct": "(B)"},
        {"question": "Q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
        {"ctx": "Q", "endings": ["x", "y"], "label": "1"},
    ],
)
def test_multiple_choice_rows_as_people_save_them(row):
    question = multiple_choice(row, None, None)
    assert (question.text, question.choices, right_choices({7: question})) == ("Q", ["x", "y"], {7: 1})


def read_file(rows):
    rows = [{"question": "Q", "choices": choices, "answer": answer} for choices, answer in rows]
    places = right_choices({at: multiple_choice(row, None, None) for at, row in enumerate(rows)})
    return [places[at] for at in range(len(rows))]


@pytest.mark.parametrize(
    ("rows", "places"),
    [
        ([([5, 20, 45], 20), ([1, 4, 8], 1)], [1, 0]),
        ([(["5", "20", "45"], "2"), (["1", "4", "8"], "1")], [2, 1]),
        ([([0.5, 1.0], "1"), (["2.0E+00", 0.25], 2)], [1, 0]),
        ([(["B", "A", "O"], "A"), (["B", "A", "O"], "O")], [1, 2]),
        ([(["B", "A", "O"], "A"), (["x", "y", "z"], "c")], [0, 2]),
        ([(["CO", "Co"], "Co"), (["x", "y"], "B")], [1, 1]),
    ],
)
def test_a_files_answers_are_all_read_in_one_way(rows, places):
    assert read_file(rows) == places


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(["x", "y"], 1), (["x", "y"], 2)], "counted from 0"),
        ([(["1", "2"], "1")], "use a letter"),
        ([([2, 3, 9], 2)], "use a letter"),
        ([([5, 20], 20), ([6, 30], 30), ([7, 40], 1)], "is not a choice's text, as those of other rows are"),
        ([(["x"], 0)], "fewer than two"),
    ],
)
def test_doubtful_multiple_choice_rows_are_refused(rows, message):
    with pytest.raises(BadRow, match=re.escape(message)):
        read_file(rows)
