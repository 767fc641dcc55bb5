"""The body of a chat completion request. Each parameter takes effect, or is refused."""

import json
import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from lm_assets.data.limits import BadRow, check_nesting
from lm_assets.data.output.spec import OutputSpec
from lm_assets.errors import first_line
from lm_assets.inference.sampling import Request, SamplingParams
from lm_assets.inference.strict_tools import ToolChoice
from lm_assets.serving.api_errors import ApiError

_LEAST_TEMPERATURE = 1e-5
"""Below this, dividing by the temperature may overflow, and the sample is the greedy one anyway."""
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
"""Parameters that describe a request to its host, and ask nothing of the answer."""
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "store": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
    "functions": ([],),
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
}
"""Parameters that are not supported, with the values that ask for nothing."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _JsonSchema(_Strict):
    """A reply is held to the schema whatever `strict` says. The name and the description are only labels."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    rules: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "_ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            message = "`response_format` has a `json_schema` exactly if its `type` is json_schema."
            raise ApiError(400, message, "response_format")
        return self


class Parameters(_Strict):
    model: str
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None
    n: int = Field(1, ge=1, le=16)
    stop: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field([], max_length=16)
    response_format: _ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def read(cls, body: bytes) -> "Parameters":
        try:
            check_nesting(given := json.loads(body))
            json.dumps(given, ensure_ascii=False).encode()
        except (ValueError, RecursionError, BadRow) as error:
            raise ApiError(400, f"The body is not valid JSON in Unicode: {first_line(error)}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        neutral = [key for key, value in given.items() if value is None or value in _NEUTRAL.get(key, ())]
        try:
            return cls(**{key: value for key, value in given.items() if key not in (*neutral, *_LABELS)})
        except ValidationError as error:
            fault = error.errors()[0]
            name = ".".join(map(str, fault["loc"]))
            if fault["type"] == "extra_forbidden":
                message = f"`{name}` is not supported by this server; leave it out."
                raise ApiError(400, message, name, "unsupported_parameter") from None
            raise ApiError(400, f"`{name}`: {fault['msg']}.", name) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [*filter(None, [stop])] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _consistent(self) -> "Parameters":
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "`max_tokens` and `max_completion_tokens` differ; give one.", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        for tool in self.tools:
            function = tool.get("function")
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ApiError(400, "Each tool must be {type: function, function: {name, ...}}.", "tools")
            if not isinstance(function.get("strict"), bool | None):
                raise ApiError(400, "A tool's `strict` must be true or false.", "tools")
            if "strict" in tool:
                raise ApiError(400, "A tool's `strict` belongs within its `function`; move it.", "tools")
        named = [{"type": "function", "function": {"name": name}} for name in self._names]
        if self.tool_choice not in ("auto", "none", *(["required", *named] if named else [])):
            message = "`tool_choice` must be auto or none, or with `tools`, required or one of them."
            raise ApiError(400, message, "tool_choice")
        return self

    @property
    def _names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    @property
    def choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, dict):
            return ToolChoice(True, self.tool_choice["function"]["name"], parallel=False)
        only = self._names[0] if len(self.tools) == 1 else None
        return ToolChoice(self.tool_choice == "required", only, self.parallel_tool_calls)

    def output(self, of_model: OutputSpec | None) -> OutputSpec | None:
        """What the reply is held to. A `response_format` takes the place of the model's labels or schema."""
        if not (asked := self.response_format):
            return of_model
        if asked.type == "text":
            return of_model and OutputSpec(reasoning=of_model.reasoning)
        schema = asked.json_schema.rules if asked.json_schema else {"type": "object"}
        return replace(of_model or OutputSpec(), labels=(), schema=schema)

    def requests(self, prompt: list[int], context: int, vocabulary: int) -> list[Request]:
        """A request for each of the `n` choices. An answer also ends where the context does."""
        bias = {int(token): change for token, change in self.logit_bias.items()}
        if max(bias, default=0) >= vocabulary:
            raise ApiError(400, f"`logit_bias`: the model's tokens end at {vocabulary - 1}.", "logit_bias")
        if (temperature := self.temperature) is None:
            temperature = float(self.seed is not None or self.n > 1 or self.top_p < 1)
        temperature *= temperature > _LEAST_TEMPERATURE
        given = SamplingParams(self.top_p, self.frequency_penalty, self.presence_penalty, bias)
        params = given if given != SamplingParams() else None
        limit = min(self.max_completion_tokens or self.max_tokens or context, context - len(prompt))
        seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        request = Request(
            prompt, limit, temperature, (), params, top_logprobs=self.top_logprobs if self.logprobs else None
        )
        return [replace(request, seed=(seed, index)) for index in range(self.n)]
