"""Tells phone, card and account numbers from sums, dates and ids.

The patterns here say where a number starts and ends. python-stdnum checks its check digits, and phonenumbers
checks it against a country's numbering plan. Both work offline, and are imported at the first candidate.
"""

import re
from collections.abc import Iterator

from lm_assets.data.redaction.detector import Match
from lm_assets.importing import IMPORT_LOCK

LEAST_DIGITS = 9
UNSURE_PHONE = "phone?"
"""The kind of a run of digits that could be a phone number, though nothing around it says so."""

_SPACES, _DASHES = "\u00a0\u2007\u2009\u202f\u3000", "\u2010\u2011\u2012\u2013\u2014\u2212\u30fc"
_AS_ASCII = (
    dict.fromkeys(map(ord, _SPACES), " ")
    | dict.fromkeys(map(ord, _DASHES), "-")
    | {full_width: chr(full_width - 0xFEE0) for full_width in range(0xFF01, 0xFF5F)}
)
_DIGIT = "[0-9\uff10-\uff19]"
_BETWEEN = f"[ ()./{_SPACES}{_DASHES}\uff08\uff09\uff0d-]"
_RUN = re.compile(f"{_DIGIT}(?:{_BETWEEN}{{0,3}}{_DIGIT}){{{LEAST_DIGITS - 1},}}+")
_MARGIN = 48

_STARTS, _ENDS = r"(?<![A-Za-z0-9$£€])(?<![0-9][.])", r"(?![A-Za-z0-9%]|[.][0-9])"
_IBAN = re.compile(r"(?<![A-Za-z0-9])(?=([A-Za-z]{2} ?[0-9]{2}(?: ?[ .-]?[A-Za-z0-9]){11,30}))")
_CARD = re.compile(
    _STARTS + r"(?:(?P<sixteen>(?:[456][0-9]|2[2-7]|35)[0-9]{2}(?P<gap>[ .-]?| - |  )(?:[0-9]{4}(?P=gap)){2}"
    r"[0-9]{4})(?:(?P=gap)[0-9]{3})?|3[046-9][0-9]{2}(?:[ -]?[0-9]){10,11})" + _ENDS
)

_DATE = re.compile(
    r"(?<![0-9.+])(?:(?:19|20)\d\d([./-])[01]?\d\1[0-3]?\d|[0-3]?\d([./-])[0-3]?\d\2(?:19|20)\d\d)(?!\d)"
    r"|(?<![0-9./+-])[0-3]?\d([./])[0-3]?\d\3\d\d(?![./-]?\d)|(?<!\d)\d\d?(?::\d\d)+"
)
_NOT_IN_A_TABLE = r"(?:(?<!\d[ ./-])|(?=[+(]|0[1-9]|(?:1[ .-])?\d{3}[.-]\d{3}[.-]))"
_PHONE = re.compile(
    _STARTS + _NOT_IN_A_TABLE + r"(?! )(?=(\(?\+? ?\(?\d(?:(?:[ ./-]| [/-] |\) ?-?|[ -]?\()?\d){8,16}))"
)
_PHONE_END = re.compile(r"(?![A-Za-wyz0-9%]|[./-][0-9]| ?[=*])")
_NORTH_AMERICAN = re.compile(r"(?:1[ .-]?)?(?:\(\d{3}\)[ -]?\d{3}[ .-]?|\d{3}([.-])\d{3}\1)\d{4}")
_INTERNATIONAL = re.compile(r"\(?(?:\+|00(?=[ 1-9].*\D))")
_NATIONAL = re.compile(r"(?!\d{5}-\d{4}$|\d{3}-\d\d-\d{4}$)(?:0[1-9]\d*\D|(?:8 ?)?\(\d{2,5}\)).*")
"""With a trunk prefix or an area code in brackets, and unlike a ZIP code or a social security number."""
_REGIONAL = {"US": r"(?:1 )?\d{3} \d{3}[ -]\d{4}", "IN": r"\d{5}[ -]\d{5}", "CN": r"1\d\d[ -]\d{4}[ -]\d{4}"}
_REGIONS = (
    *("US", "GB", "DE", "FR", "IN", "CN", "ES", "IT", "BR", "JP", "AU", "NL", "RU", "MX", "PL", "KR"),
    *("CH", "BE", "AT", "SE", "PT", "IE", "NZ", "TR", "ZA", "NG", "ID", "PH"),
)
_SAYS_PHONE = re.compile(
    r"(?:phone|mobil|m[oó]vil|whatsapp|t[eé]l[eé]fon|电话|手机|電話|(?<![a-z])(?:t[eé]l|cell|fax|mob)(?![a-z])"
    r"|\b(?:call|dial|sms|contact|(?:text|ring|reach) (?:me|us|him|her)|(?:my|his|her|our) number)\b)"
    r"\D{0,32}\Z",
    re.I,
)
_SAYS_OTHER = re.compile(
    r"(?<![a-z])(?:order|invoice|id|ref|reference|isbn|doi|account|tracking|serial|sku|timestamp|imei)"
    r"(?:[ _]?(?:number|no|is))*\W{0,4}\Z",
    re.I,
)


def find(text: str) -> Iterator[Match]:
    """Matches may overlap. An IBAN comes before the card or phone number that its digits look like."""
    for run in _RUN.finditer(text):
        offset = max(run.start() - _MARGIN, 0)
        near = text[offset : run.end() + _MARGIN].translate(_AS_ASCII)
        start, end = run.start() - offset, run.end() - offset
        for match in (*_ibans(near, start), *_cards(near, start, end), *_phones(near, start, end)):
            yield Match(match.start + offset, match.end + offset, match.kind)


def _ibans(text: str, digits_start: int) -> Iterator[Match]:
    """Those that begin shortly before a run of digits. What follows one may look like more of it."""
    for candidate in _IBAN.finditer(text, max(digits_start - 20, 0), digits_start + _MARGIN):
        with IMPORT_LOCK:
            from stdnum import iban

        for word in re.finditer(r"\w+", written := candidate[1]):
            if word.end() >= 15 and iban.is_valid(written[: word.end()], check_country=False):
                yield Match(candidate.start(), candidate.start() + word.end(), "iban")


def _cards(text: str, start: int, end: int) -> Iterator[Match]:
    """Three digits after sixteen are the end of a long number, or else its security code."""
    for candidate in _CARD.finditer(text, start, end + 2):
        with IMPORT_LOCK:
            from stdnum import luhn

        for written in filter(None, (candidate[0], candidate["sixteen"])):
            is_id = re.fullmatch(r"(?!62)\d{19}", candidate[0])  # Of such length, only UnionPay's are common.
            if not is_id and luhn.is_valid(re.sub(r"\D", "", written)):
                yield Match(candidate.start(), candidate.start() + len(written), "card")
                break


def _phones(text: str, start: int, end: int) -> Iterator[Match]:
    text, done = _DATE.sub(lambda date: ";" * len(date[0]), text), 0
    for candidate in _PHONE.finditer(text, max(start - 3, 0), end):
        if (at := candidate.start()) < done:
            continue
        before = text[max(at - _MARGIN, done) : at]
        if re.search(r"\d[/+-]\Z", before) or _SAYS_OTHER.search(before):
            continue
        ends = [at + group.end() for group in re.finditer(r"\d+", candidate[1])]
        for stop in (stop for stop in reversed(ends) if _PHONE_END.match(text, stop)):
            if kind := _phone_kind(text[at:stop], before, whole=stop == end):
                yield Match(at, stop, kind)
                if kind == "phone":
                    done = stop
                    break


def _phone_kind(written: str, before: str, whole: bool) -> str | None:
    """`whole` says that no more digits follow it."""
    if (digits := sum(map(str.isdigit, written))) < LEAST_DIGITS or written.count("(") != written.count(")"):
        return None
    if _NORTH_AMERICAN.fullmatch(written):
        return "phone"
    among_numbers = re.search(r"\d[ ()]+\Z", before)
    if _INTERNATIONAL.match(written) and not (among_numbers and not re.match(r"\(?\+\d", written)):
        number = re.sub(r"\A\(?00", "+", written)
        grouped = whole and written[0] == "+" and not written[1:].strip().isdigit()
        return "phone" if _in_plan(number, (None,), assigned=not grouped) else None
    if among_numbers:
        return None
    if _NATIONAL.fullmatch(written) and digits <= 12 and _in_plan(written, _REGIONS):
        return "phone"
    if any(re.fullmatch(form, written) and _in_plan(written, (at,)) for at, form in _REGIONAL.items()):
        return "phone"
    if not written.endswith("0000") and _SAYS_PHONE.search(before) and _in_plan(written, _REGIONS):
        return "phone"
    return UNSURE_PHONE if whole else None


def _in_plan(written: str, regions: tuple[str | None, ...], assigned: bool = True) -> bool:
    """Whether it can be dialled in one of the regions. Without `assigned`, only its length must fit."""
    with IMPORT_LOCK:
        import phonenumbers

    fits = phonenumbers.is_valid_number if assigned else phonenumbers.is_possible_number
    for region in regions:
        try:
            if fits(phonenumbers.parse(written, region)):
                return True
        except phonenumbers.NumberParseException:
            continue
    return False
