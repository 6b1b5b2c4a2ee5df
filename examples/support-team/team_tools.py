"""The team's tools, on sample data that lasts as long as the process."""

from collections import defaultdict

from coldagent import Caller

MANUALS = {
    "kettle": "Descale it monthly with vinegar and water.",
    "lamp": "Hold the switch for five seconds to reset it.",
}
INVOICES: dict[str | None, dict[str, str]] = defaultdict(lambda: {"A-1": "paid", "A-2": "due"})


def invoices(caller: Caller) -> dict[str, str]:
    """List the customer's invoices, with the state of each."""
    return INVOICES[caller.user_id]


def refund(invoice: str, caller: Caller) -> str:
    """Refund one of the customer's paid invoices."""
    theirs = INVOICES[caller.user_id]
    if theirs.get(invoice) != "paid":
        return f"The customer has no paid invoice {invoice}."
    theirs[invoice] = "refunded"
    return f"Invoice {invoice} is refunded."


def manual(product: str) -> str:
    """Read a product's manual."""
    return MANUALS.get(product.lower(), f"There are manuals for: {', '.join(MANUALS)}.")
