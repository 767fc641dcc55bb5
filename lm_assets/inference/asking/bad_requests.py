"""What a status of 400 or 422 is about. Servers use it for a prompt, a parameter and an account alike."""

import json
import re
from dataclasses import dataclass
from typing import Any

from lm_assets.inference.asking.exchange import ChatRequest

_ACCOUNT = re.compile(
    r"credit balance|insufficient[ _](balance|credit|fund|quota)|(out of|not enough|no more) credit|arrearage"
    r"|billing[ _](hard|details|not)|budget (has been )?exceeded|api[ _]key[ _](not valid|invalid|expired)"
)
_ACCOUNT_WORDS = re.compile("credit|balance|billing|quota|budget|account|payment|subscription|api.key")
_PROMPT = re.compile(
    r"context[ _](length|size|window)|(prompt|input|message)s?\W.{,20}too[ _](long|large)|^too long"
    r"|maximum model length|content[ _](filter|policy|management)|invalid_prompt|string_above_max_length"
)
_SIZE = re.compile(r"too (large|long|high)|exceed|maximum|context|at most|less than|greater than|range|<=")


@dataclass(frozen=True)
class BadRequest:
    text: str
    """The error's message, code and parameter, in lower case."""

    @classmethod
    def of(cls, body: Any) -> "BadRequest":
        if not isinstance(body, dict):
            return cls(str(body).lower())
        # A validator's list of faults repeats the request under `input`.
        faults = body["detail"] if isinstance(body.get("detail"), list) else [body]
        keys = ("message", "error", "detail", "code", "type", "param", "loc", "msg")
        told = [fault.get(key) for fault in faults if isinstance(fault, dict) for key in keys]
        return cls(" ".join(map(str, filter(None, told))).lower())

    def blames_account(self, request: ChatRequest) -> bool:
        """An error may quote the prompt, and so words that the prompt holds do not count."""
        prompt = json.dumps([request.messages, request.tools]).lower()
        return any(found[0] not in prompt for found in _ACCOUNT.finditer(self.text))

    @property
    def blames_prompt(self) -> bool:
        """Whether it surely does. Any other error needs proof that the server still answers."""
        return bool(_PROMPT.search(self.text)) and not _ACCOUNT_WORDS.search(self.text)

    def blames_limit(self, key: str) -> bool:
        """Whether the server does not know the limit on tokens by this name, whatever its value."""
        return key in self.text and not _SIZE.search(self.text)

    @property
    def blames_temperature(self) -> bool:
        return "temperature" in self.text and not self.blames_prompt
