"""Draws the pictures of the `receipts` example. The shops and their goods are model-written."""

import io
from random import Random

from PIL import Image, ImageDraw, ImageFont

_QUESTION = "Which account does this receipt go to?"
_SPLITS = {"train": 96, "held_out": 40}
_SIDE, _PAPER = 512, (340, 430)
_OWNERS = ("Alder", "Bright", "Castle", "Delta", "Elm", "Fox", "Grove", "Harbour", "Ivy", "Juniper", "King")
# For each account, the kinds of shop and what they sell.
_ACCOUNTS = {
    "meals": (("Cafe", "Bistro", "Diner"), ("Coffee", "Soup", "Sandwich", "Salad", "Pizza", "Cake")),
    "travel": (("Taxi", "Rail", "Airways"), ("Ticket", "Fare", "Luggage", "Seat", "Toll", "Transfer")),
    "office": (
        ("Paper", "Print", "Stationery"),
        ("Pens", "Stapler", "Toner", "Folders", "Envelopes", "Tape"),
    ),
    "health": (("Pharmacy", "Clinic", "Chemist"), ("Aspirin", "Bandage", "Vitamins", "Syrup", "Eye drops")),
}


def receipt_files() -> dict[str, bytes]:
    """The pictures and the two tables that label them, by their paths in a project. They are seeded."""
    random, accounts, files = Random(0), list(_ACCOUNTS), {}
    for split, count in _SPLITS.items():
        table = "file_name,prompt,label\n"
        for number in range(count):
            name, account = f"{split}/{number:03d}.png", accounts[number % len(accounts)]
            _receipt(account, random).save(picture := io.BytesIO(), "PNG")
            files[f"data/receipts/{name}"] = picture.getvalue()
            table += f"{name},{_QUESTION},{account}\n"
        files[f"data/receipts/{split}.csv"] = table.encode()
    return files


def _receipt(account: str, random: Random) -> Image.Image:
    """A slip that lies askew on a table. Only its words tell the account."""
    (shops, goods), (width, height) = _ACCOUNTS[account], _PAPER
    paper = Image.new("RGBA", _PAPER, (255, 253, random.randint(235, 255)))
    pen, heading, body = ImageDraw.Draw(paper), ImageFont.load_default(38), ImageFont.load_default(28)
    pen.text((width / 2, 45), f"{random.choice(_OWNERS)} {random.choice(shops)}", "black", heading, "mm")
    pen.text((width / 2, 95), f"{random.randint(1, 28)} May 2025", "gray", body, "mm")
    prices = {good: random.randint(150, 2500) for good in random.sample(goods, random.randint(2, 4))}
    places = [*range(160, 160 + 45 * len(prices), 45), height - 45]
    for y, (name, cents) in zip(places, (prices | {"TOTAL": sum(prices.values())}).items(), strict=True):
        pen.text((25, y), name, "black", body, "lm")
        pen.text((width - 25, y), f"{cents / 100:.2f}", "black", body, "rm")
    pen.line((25, height - 80, width - 25, height - 80), "black", 2)
    paper = paper.rotate(random.uniform(-6, 6), Image.Resampling.BICUBIC, expand=True)
    table = Image.new("RGB", (_SIDE, _SIDE), tuple(random.randint(60, 140) for _ in range(3)))
    table.paste(
        paper, (random.randint(0, _SIDE - paper.width), random.randint(0, _SIDE - paper.height)), paper
    )
    return table
