"""With no options at all, a real model finishes the job."""

import pydantic
import pytest

import litert_executor as lx

pytestmark = pytest.mark.slow
GOODS = ["notebook", "pencil", "stapler", "eraser", "folder", "ruler", "marker", "envelope", "binder", "lamp"]
GOODS += ["chair", "desk", "cable", "monitor", "keyboard"]


class Item(pydantic.BaseModel):
    name: str
    quantity: int
    price: float


class Order(pydantic.BaseModel):
    customer: str
    city: str
    items: list[Item]


@pytest.fixture(scope="module")
def granite():
    with lx.load("ibm-granite/granite-4.0-350m") as model:
        yield model


def test_question_about_a_document_of_6000_tokens_is_answered(granite):
    log = [f"On day {day} the ferry carried {day * 37 % 90 + 10} passengers across the river." for day in range(430)]
    log.insert(120, "The name of the ferry's captain is Ingrid Solberg.")
    result = granite.generate(" ".join(log) + "\n\nWhat is the name of the ferry's captain?")
    assert len(result.prompt_tokens) > 6000
    assert (result.finish_reason, "Ingrid Solberg" in result.text) == ("stop", True)


def test_record_of_300_tokens_is_filled(granite):
    # The prices are unlike the quantities: the model in float is itself unsure whether "11 at 10.25" costs 11.25.
    wanted = [(name, index + 2, 3 * index + 20.25) for index, name in enumerate(GOODS)]
    lines = "\n".join(f"- {name}: {quantity} at {price} each" for name, quantity, price in wanted)
    result = granite.generate(f"Extract the order.\nFrom: Anna Berg\nShip to: München\n{lines}", json_schema=Order)
    assert len(result.tokens) > 300
    assert (result.parsed.customer, result.parsed.city) == ("Anna Berg", "München")
    assert [(item.name.lower(), item.quantity, item.price) for item in result.parsed.items] == wanted
