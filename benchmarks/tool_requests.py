"""Seven tools, and eight model-written requests for each. Each result has a number of its own."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import pydantic


def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> dict[str, Any]:
    """Get the current temperature in a city."""
    return {"city": city, "temperature": 17, "unit": unit}


def convert_currency(amount: float, from_currency: str, to_currency: str) -> dict[str, Any]:
    """Convert an amount of money from one currency to another."""
    return {"converted_amount": 413, "currency": to_currency}


def set_timer(minutes: Annotated[int, pydantic.Field(ge=1, le=600)], label: str = "") -> dict[str, Any]:
    """Start a countdown timer."""
    return {"status": "started", "timer_number": 58}


def find_train(origin: str, destination: str) -> dict[str, Any]:
    """Find the next train between two stations."""
    return {"train_number": 742, "from": origin, "to": destination}


def add_to_shopping_list(items: list[str]) -> dict[str, Any]:
    """Add items to the shopping list."""
    return {"added": items, "total_items_on_list": 23}


def get_share_price(ticker: Annotated[str, pydantic.Field(pattern="^[A-Z]{1,5}$")]) -> dict[str, Any]:
    """Get the latest price of a company's shares."""
    return {"ticker": ticker, "price_in_dollars": 186}


def book_table(restaurant: str, guests: int, outdoors: bool = False) -> dict[str, Any]:
    """Reserve a table at a restaurant for tonight."""
    return {"status": "booked", "confirmation_number": 951}


# Each tool's number, and its requests with bars between them.
REQUESTS: dict[Callable[..., dict[str, Any]], tuple[int, str]] = {
    get_weather: (17, """
        What's the weather in Lisbon? | How warm is it in Osaka right now? |
        Give me Denver's temperature in fahrenheit. | Is it cold in Tromsø today? | temp in nairobi pls |
        I land in São Paulo in an hour. How many degrees is it there? |
        Do I need a coat in Leeds? Tell me how cold it is. | Wie warm ist es gerade in Zürich?
    """),
    convert_currency: (413, """
        How much is 380 euros in dollars? | Convert 60000 yen to pounds. |
        I have 300 GBP. What is that in Swiss francs? | 4500 kronor in euros? | What would 350.50 USD be in CAD? |
        My hotel costs 7,900 pesos. How many dollars is that? | exchange 620 AUD -> EUR |
        Combien font 400 francs suisses en euros ?
    """),
    set_timer: (58, """
        Set a timer for 10 minutes and tell me its number. | Start a 45-minute timer called bread. |
        Count down five minutes for the eggs. | Timer, half an hour, please. |
        Remind me in 90 minutes to move the car. | I need a two-hour timer for the laundry. |
        The tea has to steep for 3 min. Time it. | Give me a 25 minute focus timer.
    """),
    find_train: (742, """
        What's the next train from Paris to Lyon? | I'm in Kyoto and need a train to Tokyo. |
        Which train takes me to Edinburgh from York? | Find a rail connection Vienna - Prague. |
        next train boston to new york | How do I get from Madrid to Seville by train? |
        Is there a train from Oslo to Bergen soon? | I missed my train in Milan. Which is the next one for Rome?
    """),
    add_to_shopping_list: (23, """
        Add milk to my shopping list. How many items does it have then? | Put eggs, flour and butter on the list. |
        We're out of coffee; add it to the shopping list. | Shopping list: two lemons and a bag of rice. |
        Add "AA" batteries to the things to buy. | Don't let me forget to buy toothpaste. |
        I need to get crème fraîche and dill at the shop. Note that. | add dog food, apples, soap to my groceries
    """),
    get_share_price: (186, """
        What is AAPL trading at? | How much is one share of Microsoft? | Price of NVDA, please. |
        Check Tesla's share price. | how's ibm doing on the market today | Look up the quote for KO. |
        What would one Amazon share cost me? | I hold some Ford. What is the share worth now?
    """),
    book_table: (951, """
        Book a table for two at Chez Marie. | Reserve for 6 people at the Golden Lotus, outside if possible. |
        Get us a table at Luigi's tonight. We are four. | I'd like to dine alone at Noma this evening. Book it. |
        table for 3, Casa Pepe, terrace | Can you make a reservation at The Anchor for eight guests? |
        My wife and I want to eat at Sakura tonight; please reserve. | Reserve 12 seats at Brauhaus Sion.
    """),
}  # fmt: skip
