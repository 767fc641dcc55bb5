"""Writes the bundled samples. Their wording is model-written, and is combined here with a fixed seed."""

import csv
import json
import random
from pathlib import Path
from typing import Any

SAMPLES = Path(__file__).parent.parent / "lm_assets" / "data" / "samples"

DRINKS = ["latte", "cappuccino", "mocha", "flat white", "hot chocolate", "chai", "cortado", "americano"]
SIZES = {"S": ["small", "little"], "M": ["medium", "regular"], "L": ["large", "big"]}
MILKS = ["oat", "soy", "almond", "whole"]
PLACES = {"GO": ["to go", "to take away", "for the road"], "IN": ["for here", "to drink in", "at a table"]}
ORDERS = [
    "Could I have a {drink} {place}, please?",
    "Morning! One {drink} {place}.",
    "I'd like a {drink} {place}.",
    "Just a {drink} {place}, thanks.",
    "My friend wants a {drink} {place}.",
]

STATIONS = ["Gull Point", "North Quay", "Heron Island", "the Old Mole", "Kelp Bay", "Anvil Rock"]
WINDS = ["north", "south", "east", "west", "north-east", "south-west"]
WEATHER = {
    "light": ("calm", "Small boats may sail."),
    "fresh": ("choppy", "Small boats should stay near the shore."),
    "strong": ("rough", "The ferry will wait in harbour."),
}
SKIES = [
    "Fog will lift by noon",
    "Showers will pass by evening",
    "The sky will stay clear",
    "Rain is due tonight",
]

MESSAGES = {
    "late_delivery": [
        "My {thing} still has not come.",
        "The {thing} was due {when}, and there is no sign of it.",
        "Where has my {thing} got to?",
        "Tracking for the {thing} has not moved since {when}.",
    ],
    "damaged": [
        "The {thing} arrived with a crack in it.",
        "I opened the box {when}, and the {thing} was in pieces.",
        "There is a big dent in my new {thing}.",
        "The {thing} that came {when} is scratched all over.",
    ],
    "refund": [
        "I want my money back for the {thing}.",
        "I returned the {thing} {when}. When do you repay me?",
        "Can I send the {thing} back and be reimbursed?",
        "You charged me twice for the {thing} {when}.",
    ],
    "cancel_order": [
        "Do not send the {thing} after all.",
        "I ordered a {thing} {when} by mistake. Can you stop it?",
        "Call off my order for the {thing}.",
        "I have changed my mind about the {thing}, so do not ship it.",
    ],
    "product_question": [
        "Does the {thing} come in green?",
        "How heavy is the {thing} that I saw {when}?",
        "What is the {thing} made of?",
        "Is there a smaller {thing} than the one you showed {when}?",
    ],
}
THINGS = ["kettle", "lamp", "teapot", "mirror", "bookcase", "clock", "vase", "toaster"]
DAYS = ["yesterday", "last week", "on Monday", "this morning"]


def support_message(chance: random.Random) -> tuple[str, str]:
    label = chance.choice(list(MESSAGES))
    text = chance.choice(MESSAGES[label]).format(thing=chance.choice(THINGS), when=chance.choice(DAYS))
    return chance.choice(["", "Hello. ", "Hi there! ", "Good morning. "]) + text, label


def order_as_object(chance: random.Random) -> dict[str, Any]:
    ticket = order(chance)
    place, size, drink, milk = ticket["completion"].split(" | ")
    answer = {"drink": drink, "size": SIZES[size][0], "milk": milk, "to_go": place == "GO"}
    return {"prompt": ticket["prompt"], "answer": answer}


def order(chance: random.Random) -> dict[str, Any]:
    drink, size, milk, place = (chance.choice(list(options)) for options in (DRINKS, SIZES, MILKS, PLACES))
    wanted = f"{chance.choice(SIZES[size])} {drink} with {milk} milk"
    prompt = chance.choice(ORDERS).format(drink=wanted, place=chance.choice(PLACES[place]))
    return {"prompt": prompt, "completion": f"{place} | {size} | {drink} | {milk}"}


def order_pair(chance: random.Random) -> dict[str, Any]:
    """An order with its ticket, and with that ticket wrong in one field."""
    right = order(chance)
    fields, at = right["completion"].split(" | "), chance.randrange(4)
    fields[at] = chance.choice([own for own in (PLACES, SIZES, DRINKS, MILKS)[at] if own != fields[at]])
    return {"prompt": right["prompt"], "chosen": right["completion"], "rejected": " | ".join(fields)}


def forecast(chance: random.Random) -> dict[str, Any]:
    strength, (sea, advice) = chance.choice(list(WEATHER.items()))
    return {
        "text": f"Harbour report for {chance.choice(STATIONS)}. The wind is {strength} from the "
        f"{chance.choice(WINDS)}, and the sea is {sea}. {chance.choice(SKIES)}. {advice}"
    }


def compound(chance: random.Random) -> dict[str, Any]:
    """An unbranched alcohol, amine, chloride or thiol, with its formula and weight worked out."""
    carbons = chance.randint(1, 30)
    atom, hydrogens, weight = chance.choice(
        [("O", 2, 15.999), ("N", 3, 14.007), ("Cl", 1, 35.45), ("S", 2, 32.06)]
    )
    before, hydrogens = chance.randint(0, (carbons - 1) // 2), 2 * carbons + hydrogens
    return {
        "SMILES": "C" * carbons + atom
        if not before
        else f"{'C' * before}C({atom}){'C' * (carbons - before - 1)}",
        "formula": f"C{carbons if carbons > 1 else ''}H{hydrogens}{atom}",
        "WEIGHT": round(12.011 * carbons + 1.008 * hydrogens + weight, 3),
        "HEAVYATOMCOUNT": carbons + 1,
        "RINGCOUNT": 0,
    }


def sums(chance: random.Random) -> list[dict[str, Any]]:
    rows = [{"prompt": f"What is {a} + {b}?", "total": a + b} for a in range(1, 21) for b in range(1, 11)]
    chance.shuffle(rows)
    return rows


if __name__ == "__main__":
    writers = {"orders": order, "order_pairs": order_pair, "forecasts": forecast, "compounds": compound}
    for name, write in (writers | {"order_objects": order_as_object}).items():
        chance, lines = random.Random(0), {}
        while len(lines) < 400:
            lines[json.dumps(write(chance)) + "\n"] = None
        (SAMPLES / f"{name}.jsonl").write_text("".join(lines))
    (SAMPLES / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums(random.Random(0))))
    chance = random.Random(0)
    messages = [*dict.fromkeys(support_message(chance) for _ in range(1000))][:400]
    with (SAMPLES / "support.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("text", "label"), *messages])
