"""Lays a conversation's replies out as they will be served: each after its generation prompt.

Replies share a sequence as long as each one's prompt starts with all that came before. A template that
rewrites earlier turns breaks that, and so gives several sequences.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lm_assets.data import limits
from lm_assets.data.limits import BadRow
from lm_assets.data.records.inline_thoughts import thought_and_answer, without_thought
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.chat_template import ANSWER, STAND_IN, ChatTemplate, Span
from lm_assets.data.tokenizing.completeness import ContentLost, contains
from lm_assets.data.tokenizing.thoughts import Thoughts

# Rendering each reply's prompt takes time in the square of their number, so past this many it is done in
# windows of a few.
_MANY_REPLIES, _WINDOW = 16, 6
_MOST_CHARACTERS = 2 * limits.RECORD_CHARACTERS


@dataclass(slots=True)
class Sequence:
    text: str
    replies: dict[int, Span] = field(default_factory=dict)
    """Each reply's span in the text, by its message's index, in order."""


@dataclass
class ReplyLayout:
    template: ChatTemplate

    @cached_property
    def thoughts(self) -> Thoughts:
        return Thoughts.of(self.template)

    def sequences(self, messages: list[Message], tools: Any, replies: list[int]) -> list[Sequence]:
        """The sequences that train these replies. The last is the full conversation, and may train none."""
        if len(replies) > _MANY_REPLIES:
            sequences = self._reply_by_reply(messages, tools, replies[-1:])
            if (earlier := self._in_windows(messages, tools, replies, sequences[0])) is not None:
                sequences[0].replies = earlier | sequences[0].replies
                return sequences
        return self._reply_by_reply(messages, tools, replies)

    def _reply_by_reply(self, messages: list[Message], tools: Any, replies: list[int]) -> list[Sequence]:
        full_text = self.template.render(messages, tools)
        sequences, size = [Sequence(full_text)], 0
        for index in reversed(replies):
            prompt, reply = self._reply(messages, tools, index, full_text)
            text, start = sequences[-1].text, len(prompt)
            if not (text.startswith(prompt) and (matched := self._reply_in(text, prompt, reply))):
                sequences.append(Sequence(prompt + (matched := reply)))
                if (size := size + len(sequences[-1].text)) > _MOST_CHARACTERS:
                    raise BadRow(
                        "the chat template rewrites its earlier turns, which makes sequences past the "
                        f"limit of {_MOST_CHARACTERS:,} characters",
                        "split it, or set `data.train_on: last_turn`",
                    )
            sequences[-1].replies[index] = start, start + len(matched)
        return [Sequence(each.text, dict(reversed(each.replies.items()))) for each in reversed(sequences)]

    def _reply_in(self, text: str, prompt: str, reply: str) -> str:
        """The reply as the text has it after this prompt, perhaps without a last reply's empty thought."""
        if text.startswith(reply, len(prompt)):
            return reply
        bare = reply.removeprefix(self.template.lead)
        return bare if text.startswith(bare, len(prompt)) and not self.thoughts.opened_by(prompt) else ""

    def _in_windows(
        self, messages: list[Message], tools: Any, replies: list[int], last: Sequence
    ) -> dict[int, Span] | None:
        """The spans of all earlier replies in the last one's sequence, or None if the template rewrites any.

        A window is the conversation's opening and a few turns. Its first reply ties it to the one before.
        """
        spans: dict[int, Span] = {}
        for at in range(0, len(replies) - 2, _WINDOW):
            indices = replies[at : at + _WINDOW + 2]
            skipped = indices[0] - replies[1] if at else 0
            window = messages[: indices[0] - skipped] + messages[indices[0] : indices[-1] + 1]
            try:
                first = self._reply_by_reply(window, tools, [index - skipped for index in indices])[0]
            except BadRow:
                return None
            local = list(first.replies.values())[: len(indices) - 1]
            if len(local) < len(indices) - 1:
                return None
            begin = local[0][1] if at else 0
            shift = spans[indices[0]][1] - begin if at else 0
            if not last.text.startswith(first.text[begin : local[-1][1]], begin + shift):
                return None
            moved = {index: (a + shift, b + shift) for index, (a, b) in zip(indices, local, strict=False)}
            spans |= {index: span for index, span in moved.items() if index not in spans}
        # A prompt may also depend on turns that no window holds together.
        for index in {replies[max(1, (len(replies) - 2) >> halved)] for halved in range(8)}:
            if last.text[: spans[index][0]] != self.template.prompt(messages[:index], tools):
                return None
        return spans

    def _reply(self, messages: list[Message], tools: Any, index: int, full_text: str) -> tuple[str, str]:
        """A reply's generation prompt, and what the model is to write after it."""
        template, thoughts, message, earlier = self.template, self.thoughts, messages[index], messages[:index]
        calls, (thought, answer) = bool(message.get("tool_calls")), thought_and_answer(message)
        if index:
            prompt = template.prompt(earlier, tools)
            if index < len(messages) - 1:
                full_text = template.render([*earlier, message], tools)
        else:  # A greeting has no prompt, so it is found by what changes when it is replaced.
            prompt, _, after = template.render([ANSWER, *messages[1:]], tools).partition(STAND_IN)
            full_text = full_text.removesuffix(after.removeprefix(template.ending[0]))
        opened, wanted = thoughts.opened_by(prompt), thought and message.get("weight", 1)
        if wanted and thoughts.closed_by(prompt):
            raise ContentLost(
                "reasoning", "its prompt closes the thought, unless `data.template_variables` opens it"
            )

        def after_start(start: str) -> str | None:
            if not full_text.startswith(start):
                return None
            reply = full_text[len(start) :]
            if (opened or (wanted and message.get("reasoning_content"))) and not thoughts.closed_in(reply):
                return None
            kept = not wanted or contains(reply.rpartition(answer.strip() or "\0")[0] or reply, thought)
            return template.finished(reply, calls) if kept else None

        if reply := after_start(prompt):
            return prompt, reply
        heading = template.heading(earlier, tools) if index else prompt
        if not opened and (reply := after_start(heading.removesuffix(template.lead))):
            return prompt, reply
        if wanted and not (thoughts.known and index):
            raise ContentLost("reasoning")

        # The model writes a thought that the template does not, so it is put between prompt and answer.
        if index and (plain := without_thought(message)) != message:
            full_text = template.render([*earlier, plain], tools)
        if not full_text.startswith(heading.rstrip()):
            raise BadRow(
                "a reply cannot be found in what the chat template makes of it", "set another `data.template`"
            )
        reply = full_text[len(heading if full_text.startswith(heading) else heading.rstrip()) :]
        if opened or wanted:
            reply = reply.lstrip("\n") if thoughts.closing.endswith("\n") else reply
            reply = ("" if opened else thoughts.opening) + thought + thoughts.closing + reply
        return prompt, template.finished(reply, calls)
