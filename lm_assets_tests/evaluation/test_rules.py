import re

import pytest
from math_verify import parse, verify

from lm_assets.data.limits import BadRow
from lm_assets.evaluation.answer_rules import RULES
from lm_assets.evaluation.choices import multiple_choice
from lm_assets.evaluation.intervals import proportion, ratio
from lm_assets.recipe.schema import Evaluation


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
        ("It is 3", "3", False),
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


def test_intervals_equal_hand_arithmetic():
    assert list(proportion([1] * 8 + [0] * 2).values()) == pytest.approx([0.8, 0.4902, 0.9433], abs=1e-4)
    assert proportion([0] * 10)["high"] == pytest.approx(0.2775, abs=1e-4)
    # The mean of 1, 2 and 6 has a standard error of the root of 7/3.
    assert list(ratio([1, 2, 6], [1, 1, 1]).values()) == pytest.approx([3, 0.0061, 5.9939], abs=1e-4)
    assert ratio([4, 18], [1, 9])["value"] == 2.2
    assert ratio([4], [2]) == {"value": 2, "low": None, "high": None}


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
    assert multiple_choice(row, Evaluation()) == ("Q", ["x", "y"], 1)


@pytest.mark.parametrize(
    ("choices", "answer", "message"),
    [(["x", "y"], 2, "counted from 0"), (["1", "2"], "1", "use a letter"), (["x"], 0, "fewer than two")],
)
def test_doubtful_multiple_choice_rows_are_refused(choices, answer, message):
    with pytest.raises(BadRow, match=re.escape(message)):
        multiple_choice({"question": "Q", "choices": choices, "answer": answer}, Evaluation())
