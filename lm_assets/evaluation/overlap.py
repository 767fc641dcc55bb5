"""How many words an answer shares with its reference, in any script."""

import re
import unicodedata
from collections import Counter

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han, which put no space between words, and emoji.
_UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
    "\u2600-\u27bf\U0001f300-\U0001faff"
)
_WORD = re.compile(f"[{_UNSPACED}]|[^ {_UNSPACED}]+")
_INVISIBLE = re.compile("[\u00ad\u200c-\u200f\u2060\ufe00-\ufe0f\ufeff]")


def words(text: str) -> list[str]:
    """Splits text into casefolded words. Combining marks stay, and punctuation only if there is no word."""
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text).casefold())
    return _WORD.findall("".join(char if _in_a_word(char) else " " for char in plain)) or plain.split()


def _in_a_word(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LMN" or (category == "So" and character >= "\u2600")


def token_f1(answer: str, reference: str) -> float:
    given, wanted = words(answer), words(reference)
    return _f_measure((Counter(given) & Counter(wanted)).total(), given, wanted)


def rouge_l(answer: str, reference: str) -> float:
    given, wanted = words(answer), words(reference)
    return _f_measure(_longest_common_subsequence(given, wanted), given, wanted)


def _f_measure(shared: int, given: list[str], wanted: list[str]) -> float:
    return 2 * shared / (len(given) + len(wanted)) if given or wanted else 1.0


def _longest_common_subsequence(given: list[str], wanted: list[str]) -> int:
    """Bit-parallel: a row of the usual table is one integer, with a 0 wherever the length rises."""
    places: dict[str, int] = {}
    for place, word in enumerate(wanted):
        places[word] = places.get(word, 0) | 1 << place
    row = ones = (1 << len(wanted)) - 1
    for word in given:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & ones
    return len(wanted) - row.bit_count()
