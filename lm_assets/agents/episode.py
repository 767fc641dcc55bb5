"""One conversation between a model and its instance of an environment, as messages."""

from lm_assets.agents.tools.environment import Environment, Instance, ToolResult
from lm_assets.agents.trajectory import Attempt, Ending, Trajectory
from lm_assets.data.records.record import Message
from lm_assets.errors import UserError
from lm_assets.inference.reply_form import Parts
from lm_assets.store.hashing import hash_value

MOST_AT_ONCE = 128
"""How many rollouts have an instance of the environment at a time."""
_MALFORMED = "The tool call could not be read. Write it again, in the right form."


class Episode:
    """Its methods run the user's code, and so may take long."""

    def __init__(self, environment: Environment, attempt: Attempt) -> None:
        self.environment, self.attempt = environment, attempt
        self.trajectory = Trajectory(attempt.row, list(attempt.row.messages), len(attempt.row.messages))
        self._instance = Instance(environment, attempt.row)

    def start(self) -> None:
        """As in TRL, what `reset` returns is added to the end of the last message."""
        seeds = (int(hash_value(seed)[:8], 16) for seed in (self.attempt.task_seed, self.attempt.seed))
        messages, observation = self.trajectory.messages, self._instance.reset(*seeds)
        messages[-1] = messages[-1] | {"content": messages[-1]["content"] + observation}
        if not any(message["content"].strip() for message in messages):
            raise UserError(
                f"{self.attempt.row.where}: has no prompt, and `reset` returns none. Name the prompt's field "
                "with `columns: {prompt: FIELD}`, or return the task's text from `reset`."
            )

    def respond(self, reply: Parts, has_malformed_call: bool = False) -> None:
        """Adds the model's reply. Then it runs the reply's calls in order, or ends."""
        trajectory = self.trajectory
        trajectory.messages.append(message := reply.as_message(trajectory.tool_calls))
        if reply.cut_off:
            return self.end(Ending.CUT_OFF)
        if not (reply.calls or has_malformed_call):
            return self.end(Ending.ANSWERED)
        if trajectory.turns >= self.environment.spec.max_turns:
            return self.end(Ending.MAX_TURNS)
        for (name, arguments), call in zip(reply.calls, message.get("tool_calls", ()), strict=True):
            if name in self.environment.owners:
                self.environment.report(name, result := self._instance.call(name, arguments), trajectory.row)
            else:
                result = ToolResult.of_error(f"Tool {name} not found.")
                trajectory.invalid_calls += 1
            self._add(result, {"name": name, "tool_call_id": call["id"]})
            if self._instance.crashed:
                return self.end(Ending.CRASHED)
        if has_malformed_call:
            trajectory.invalid_calls += 1
            self._add(ToolResult.of_error(_MALFORMED), {})

    def end(self, ending: Ending) -> None:
        if name := self.environment.reward_name:
            self.trajectory.rewards[name] = self._instance.reward()
        self._instance.close()
        self.trajectory.ending = ending

    def _add(self, result: ToolResult, about: Message) -> None:
        self.trajectory.tool_calls += 1
        self.trajectory.tool_errors += result.failed
        self.trajectory.messages.append({"role": "tool", **about, "content": result.text})
