"""ChemLactica's format: a compound's properties between tags, in an order seeded by the compound."""

import json
import math
import random
from typing import Any

from lm_assets.data.limits import BadRow

_TWO_DECIMALS = ("SAS", "WEIGHT", "TPSA", "CLOGP", "QED", "FRACTIONCSP3")
_UNCHANGED = (
    *("IUPAC", "NUMHDONORS", "NUMHACCEPTORS", "NUMHETEROATOMS", "NUMROTATABLEBONDS", "NOCOUNT"),
    *("NHOHCOUNT", "RINGCOUNT", "HEAVYATOMCOUNT"),
    *(
        f"NUM{kind}{ring}"
        for kind in ("AROMATIC", "SATURATED", "ALIPHATIC")
        for ring in ("RINGS", "HETEROCYCLES", "CARBOCYCLES")
    ),
)
_MOST_RELATED = 10

TAGS = (
    "[START_SMILES]",
    "[END_SMILES]",
    *(
        f"[{slash}{name}]"
        for name in ("SIMILAR", "PROPERTY", "SYNONYM", "FORMULA", *_TWO_DECIMALS, *_UNCHANGED)
        for slash in ("", "/")
    ),
)


def tagged(row: Any) -> str:
    compound = json.loads(row) if isinstance(row, str) else row
    fields = {key: value for key, value in compound.items() if key != "CID" and value not in ("", [], None)}
    rng = random.Random(json.dumps(fields, sort_keys=True))
    keys = sorted(fields)
    rng.shuffle(keys)
    if rng.random() < 0.5:
        keys.sort(key=lambda key: key != "SMILES")
    return "".join(_rendered(key, fields[key], rng) for key in keys)


def _rendered(key: str, value: Any, rng: random.Random) -> str:
    if key == "SMILES":
        return f"[START_SMILES]{value}[END_SMILES]"
    if key == "related":
        chosen = rng.sample(value, _MOST_RELATED) if len(value) > _MOST_RELATED else value
        name, texts = "SIMILAR", [f"{e['SMILES']} {_decimal(e['similarity'], 'similarity')}" for e in chosen]
    elif key == "experimental":
        name, texts = "PROPERTY", [f"{e['PROPERTY_NAME']} {e['PROPERTY_VALUE']}" for e in value]
    elif key == "synonyms":
        name, texts = "SYNONYM", [entry["name"] for entry in value]
    elif key in _TWO_DECIMALS:
        name, texts = key, [_decimal(value, key)]
    elif key == "formula" or key in _UNCHANGED:
        name, texts = key.upper(), [value]
    else:
        raise BadRow(f"has the key `{key}`, which the chemlactica format has no tag for", "remove it")
    return "".join(f"[{name}]{text}[/{name}]" for text in texts)


def _decimal(value: Any, key: str) -> str:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise BadRow(f"`{key}` is {value!r}, not a number", "mend it")
    return f"{number:.2f}"
