"""The parameters, finish reasons, typed parts and errors of real servers, played by a mock."""

import json

import pytest

from lm_assets.errors import UserError
from lm_assets_tests.chat_server import Response, completion, failure
from lm_assets_tests.teacher.taught import answers, in_capitals, questions, replies, teach

pytestmark = pytest.mark.filterwarnings("ignore")


def text(words, kind="text"):
    return {"type": kind, "text": words}


def test_reasoning_is_kept_in_every_form(project, server):
    thought, answer = "Ice is less dense.", "It floats."
    cited = [text("Ice is "), {"type": "reference", "reference_ids": [1]}, text("less dense.")]
    hidden = {"type": "redacted_thinking", "data": "AAAA"}
    forms = [
        completion([{"type": "thinking", "thinking": cited}, text("It "), text("floats.")]),
        completion([hidden, {"type": "thinking", "thinking": thought, "signature": "AAAA"}, text(answer)]),
        completion([{"type": "reasoning", "summary": [text(thought, "summary_text")]}, text(answer)]),
        completion([text(answer, "output_text"), text(thought, "reasoning")]),
        completion([text(thought) | {"thought": True}, answer]),
        completion([{"type": "thinking", "thinking": thought}, text(answer)], reasoning_content=thought),
        completion(answer, thinking=thought),
        completion(answer, reasoning=None, reasoning_details=[text(thought, "reasoning.text")]),
        completion(answer, thinking_blocks=[{"type": "thinking", "thinking": thought}]),
        completion(f"{thought}\n</think>\n\n{answer}"),
        completion([text(f"<think>{thought}</think>"), text(answer)]),
    ]
    asked = questions(len(forms))
    server.reply = dict(zip(asked, forms, strict=True)).get
    expected = {"role": "assistant", "content": answer, "reasoning_content": thought}
    assert replies(teach(project, server.model, asked)) == [(row + 1, expected) for row in range(len(forms))]


def test_only_known_good_finish_reasons_count_and_the_others_are_asked_again(project, server):
    good = ["stop", "STOP", "eos_token", "end_turn", "stop_sequence"]
    passing = ["aborted", "insufficient_system_resource", "never_heard_of", "None"]
    server.reply = lambda reason: completion(f"Ends in {reason}", None if reason == "None" else reason)
    teach(project, server.model, [*good, "model_length", *passing])
    assert answers(project) == [f"Ends in {reason}" for reason in good]
    assert 'is cut off, with the finish reason "aborted"' in project.removed()[1]["reason"]
    server.asked()
    server.reply = lambda reason: "Whole."
    teach(project, server.model, [*good, "model_length", *passing, "new"])
    assert answers(project)[len(good) :] == ["Whole."] * 5
    assert server.asked() == sorted([*passing, "new"])


def test_a_server_that_breaks_off_every_reply_stops_the_build(project, server):
    server.reply = lambda question: completion("Half", "aborted")
    with pytest.raises(UserError, match='end with the finish reason "aborted"'):
        answers(teach(project, server.model | {"concurrency": 1}, questions(50)))
    assert len(set(server.asked())) == 10


def test_a_refusal_by_the_model_is_asked_once_and_never_trained_on(project, server):
    script = {
        "a": completion(None, refusal="I cannot help with that."),
        "b": completion("Half of it", "content_filter"),
        "c": completion([{"type": "refusal", "refusal": "No."}]),
        "d": Response({"choices": [{"finish_reason": "content_filter"}]}),
    }
    server.reply = lambda question: script.get(question, "Yes.")
    assert answers(teach(project, server.model, [*script, "e"])) == ["Yes."]
    assert [row["reason"] for row in project.removed()] == ["the teacher's answer is a refusal"] * 4
    assert answers(teach(project, server.model, answers={"max_new_tokens": 2000})) == ["Yes."]
    assert server.asked() == [*script, "e"]


def like_azure(request):
    def unsupported(param, message):
        return Response({"error": {"message": message, "param": param, "code": "unsupported_value"}}, 400)

    if "max_tokens" in request:
        advice = "Use 'max_completion_tokens' instead."
        return unsupported("max_tokens", f"'max_tokens' is not supported with this model. {advice}")
    if request.get("temperature", 1) != 1:
        return unsupported("temperature", "Only the default (1) value is supported.")
    return None


def like_a_validator(request):
    faults = [
        {"loc": ["body", key], "msg": "Extra inputs are not permitted", "input": request[key]}
        for key in ("temperature", "max_tokens")
        if key in request
    ]
    return Response({"detail": faults[:1]}, 422) if faults else None


@pytest.mark.parametrize("check", [like_azure, like_a_validator])
def test_a_server_that_refuses_our_parameters_works_with_no_key_set(project, server, check):
    server.check, asked = check, questions(5)
    teach(project, server.model | {"concurrency": 1}, asked, {"max_new_tokens": 77})
    assert answers(project) == in_capitals(asked)
    assert [request.get("max_completion_tokens") for request in server.requests[2:]] == [77] * 5
    assert project.log.count("sage refuses a temperature of 0, so it uses its own.") == 1
    server.asked()
    answers(teach(project, server.model, questions(6), {"max_new_tokens": 77}))
    assert set(server.asked()) == set(questions(1, 5))


def test_a_temperature_that_was_chosen_is_not_dropped(project, server):
    server.check = like_azure
    with pytest.raises(UserError, match=r"refuses a temperature of 0\.7; remove `answers\.temperature`"):
        answers(teach(project, server.model, questions(2), {"temperature": 0.7}))


@pytest.mark.parametrize(
    "message",
    [
        "'max_tokens' is too large: 1024. This model's maximum context length is 2048 tokens.",
        "Cannot read the message: at what temperature are insufficient funds reported?",
    ],
)
def test_one_rows_error_changes_no_parameter_of_the_others(project, server, message):
    asked = ["At what temperature are insufficient funds reported?", *questions(3)]
    server.reply = lambda question: failure(400, message) if question == asked[0] else question.upper()
    teach(project, server.model | {"concurrency": 1}, asked, data={"allow_bad_rows": 0.3})
    assert answers(project) == in_capitals(asked[1:])
    assert {(request["max_tokens"], request["temperature"]) for request in server.requests[-3:]} == {
        (1024, 0)
    }


@pytest.mark.parametrize(
    "message", ["Your credit balance is too low to access the API.", "Konto gesperrt.", "Error 1113"]
)
@pytest.mark.parametrize(("count", "good"), [(90, 1), (4, 3)])
def test_an_empty_account_stops_the_build_whatever_its_words(project, server, message, count, good):
    asked = questions(count)
    server.reply = lambda question: question.upper() if question in asked[:good] else failure(400, message)
    teach(project, server.model | {"concurrency": 1}, asked, data={"allow_bad_rows": 0.99})
    for _ in range(2):
        with pytest.raises(UserError, match=f"left {count - good} of .*400: {message.rstrip('.')}"):
            answers(project)
        assert len(server.asked()) <= 12
    server.reply = str.upper
    assert answers(project) == in_capitals(asked)
    assert server.asked() == asked[good:]


@pytest.mark.parametrize("at", [0, 3])
def test_a_refusal_in_unknown_words_is_a_bad_row_while_the_server_answers_others(project, server, at):
    asked = questions(4)
    server.reply = lambda question: failure(400, "Nein.") if question == asked[at] else question.upper()
    teach(project, server.model | {"concurrency": 1}, asked, data={"allow_bad_rows": 0.3})
    assert answers(project) == in_capitals(asked[:at] + asked[at + 1 :])
    assert server.asked() == ["Say OK."] * (at == 3) + asked


def test_a_judge_with_an_empty_account_stores_no_verdicts(project, server, in_process):
    project.write("asked.jsonl", [{"prompt": question} for question in questions(4)])
    judge = server.model | {"concurrency": 1}
    entry = {"source": "asked.jsonl", "metric": "judge", "judge": judge, "max_new_tokens": 4}
    project.recipe(adapter={"init": "default"}, train={"steps": 2, "learning_rate": 0.1}, evaluation=[entry])
    server.reply = lambda question: "Verdict: A" if len(server.requests) <= 2 else failure(400, "Leer.")
    with pytest.raises(UserError, match="refuses every request"):
        project.build(asset="evaluation")
    assert not [*project.path.glob(".lm_assets/results/verdicts/*")]
    server.reply = lambda question: "Verdict: A"
    assert '"unreadable": 0' in json.dumps(project.build(asset="evaluation").metrics)
