"""A shop's help desk. Each public method is a tool, and its docstring describes it to the model."""

import random

CITIES = ("Leeds", "Bristol", "Oxford", "Dublin", "Paris", "Madrid", "Berlin", "Vienna", "Rome", "Oslo")


class Shop:
    def reset(self, customer: str, wanted: str, seed: int, **row: object) -> None:
        chance = random.Random(seed)
        self.customer, self.order = customer, chance.randrange(100, 1000)
        self.origin, self.city = chance.sample(CITIES, 2)
        self.price = str(chance.randrange(10, 100))
        self.right = self.city if wanted == "city" else self.price
        self.answers: list[str] = []

    def find_order(self, customer: str) -> str:
        """Finds a customer's order.

        Args:
            customer: A name.
        """
        if customer != self.customer:
            raise ValueError("No such customer.")
        return f"Order {self.order}, sent from {self.origin}."

    def get_city(self, order: int) -> str:
        """Says where a parcel is now.

        Args:
            order: Its number.
        """
        self._check(order)
        return f"Now in {self.city}."

    def get_price(self, order: int) -> str:
        """Says what an order cost.

        Args:
            order: Its number.
        """
        self._check(order)
        return f"Paid {self.price} euros."

    def give_answer(self, answer: str) -> str:
        """Answers the question.

        Args:
            answer: A city or a number.
        """
        self.answers.append(str(answer))
        return "Sent."

    def get_reward(self) -> float:
        return float(self.answers == [self.right])

    def _check(self, order: int) -> None:
        if order != self.order:
            raise ValueError("No such order.")
