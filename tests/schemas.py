"""A dozen schemas of the kinds that applications send, as pydantic writes them."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Mood(enum.StrEnum):
    GOOD = "good"
    BAD = "bad"
    MIXED = "très mitigé"


class Priority(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Person(BaseModel):
    name: str = Field(description="As on a passport.")
    age: int = Field(ge=0, le=120)
    nickname: str | None = None


class Review(Closed):
    mood: Mood
    score: float = Field(gt=0, le=1)
    tags: list[Literal["price", "speed", "size"]] = Field(min_length=1, max_length=3)


class Address(Closed):
    city: str = Field(min_length=2, max_length=20)
    zip: str = Field(pattern=r"^\d{5}(-\d{4})?$")


class Customer(Closed):
    home: Address
    work: Address | None


class Line(Closed):
    sku: str = Field(pattern="^[A-Z]{2}[0-9]{3}$")
    count: int = Field(gt=0, lt=100, multiple_of=5)


class Order(Closed):
    lines: list[Line] = Field(min_length=1, max_length=2)
    paid: bool = False


class Event(Closed):
    day: datetime.date
    at: datetime.datetime


class Ticket(Closed):
    id: uuid.UUID
    priority: Priority


class Cat(Closed):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(Closed):
    kind: Literal["dog"]
    good: bool


class Owner(Closed):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Tree(Closed):
    n: int = Field(ge=-5, le=5)
    kids: list["Tree"] = Field(max_length=2)


class Point(Closed):
    at: tuple[Annotated[float, Field(ge=-90, le=90)], Literal["N", "S"]]
    label: str = Field(alias='名 "x"')


class Counts(Closed):
    by_word: dict[str, Annotated[int, Field(ge=0, le=99)]] = Field(max_length=2)


class Step(Closed):
    why: str
    result: int | str | None


class Reasoning(Closed):
    steps: list[Step] = Field(min_length=1, max_length=2)


MODELS = [Person, Review, Address, Customer, Order, Event, Ticket, Owner, Tree, Point, Counts, Reasoning]
SCHEMAS = [model.model_json_schema() for model in MODELS]
