"""Writes the `agent` example's data: tasks for the shop, and conversations of a careless assistant."""

import json
import random
import runpy
from typing import Any

Row = dict[str, Any]

_QUESTIONS = {
    "city": (
        "Which city is {}'s parcel in?",
        "Which city has {}'s parcel reached?",
        "Name the city of {}'s parcel.",
    ),
    "price": ("What price did {} pay?", "What is the price of {}'s order?", "Name the price of {}'s order."),
}
_TRAINED = (
    "Maya Omar Lena Hugo Iris Theo Nora Ivan Ruth Paul Zara Finn Alma Noah Tess Karl Emma Ravi Rosa Jack"
)
_HELD_OUT = "Sara Leo Anna Mark Nina Adam Clara Oscar Julia Peter"
_LOOKS_UP = 0.3
_TOOLS = ("find_order", "get_city", "get_price", "give_answer")


def shop_files(environment: str) -> dict[str, bytes]:
    """`environment` is the path of the file that has the class `Shop`."""
    chance, shop = random.Random(0), runpy.run_path(environment)["Shop"]()
    files = {
        "data/shop_chats.jsonl": [_chat(shop, task, chance) for task in _tasks(_TRAINED, 192, chance)],
        "data/shop_tasks.jsonl": _tasks(_TRAINED, 256, chance),
        "data/shop_test.jsonl": _tasks(_HELD_OUT, 60, chance),
    }
    return {name: "".join(json.dumps(row) + "\n" for row in rows).encode() for name, rows in files.items()}


def _tasks(customers: str, count: int, chance: random.Random) -> list[Row]:
    tasks = []
    for number in range(count):
        customer, wanted = chance.choice(customers.split()), ("city", "price")[number % 2]
        prompt = chance.choice(_QUESTIONS[wanted]).format(customer)
        tasks.append(
            {"prompt": prompt, "customer": customer, "wanted": wanted, "seed": chance.getrandbits(31)}
        )
    return tasks


def _chat(shop: Any, task: Row, chance: random.Random) -> Row:
    """It finds the order. Then it mostly guesses, and only sometimes looks the answer up."""
    from transformers.utils.chat_template_utils import get_json_schema

    shop.reset(**task)
    calls: list[tuple[str, Row]] = [("find_order", {"customer": shop.customer})]
    if looks := chance.random() < _LOOKS_UP:
        calls.append((f"get_{task['wanted']}", {"order": shop.order}))
    answer = (
        shop.right if looks else shop.origin if task["wanted"] == "city" else str(chance.randrange(10, 100))
    )
    messages = [{"role": "user", "content": task["prompt"]}]
    for name, arguments in [*calls, ("give_answer", {"answer": answer})]:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": getattr(shop, name)(**arguments)})
    tools = [get_json_schema(getattr(shop, name)) for name in _TOOLS]
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}], "tools": tools}
