"""Finding payment card numbers, in linear time.

One number in ten passes the Luhn check, so a card must also have a network's prefix and length,
and be grouped as cards are.
"""

import re

_MARK = "[card number]"
_SPACES = " \xa0\u2009\u202f"
_SEPARATOR = f"[{_SPACES}\u2010-\u2013-]"
_RUN = re.compile(rf"(?<![0-9])[0-9](?:{_SEPARATOR}?[0-9]){{12,}}+")
_OTHER_DIGITS = re.compile(
    r"""(?aix) (
        [\da-f]{8} (?:-[\da-f]{4}){3} -[\da-f]{12}  # a UUID
      | [\da-f]{24,}+                               # a hash or an object's id
      | \\u[\da-f]{4}                               # an escape in JSON
      | (?<=\d\.) \d{5,}+                           # a fraction
      | (?<!\w) \+\d{7,15}+ (?!\d)                  # a phone number
      | (?<!\d) \d\d?/                              # an expiry's month
    )"""
)
# These look ahead, so that a chance match cannot hide a card that it overlaps.
_GROUPINGS = [
    re.compile(rf"(?a)(?<!\d)(?=({grouping.replace('_', f'({_SEPARATOR})')})(?!\d))")
    for grouping in (
        r"\d{13,19}",
        r"\d{4}_\d{4}\2\d{4}\2\d{1,4}",
        r"\d{4}_\d{4}\2\d{4}\2\d{4}\2\d{1,3}",
        r"\d{4}_\d{6}\2\d{4,5}",
        r"\d{4}_\d{3}\2\d{3}\2\d{3}",
        r"\d{6}_\d{13}",
    )
]
_NETWORKS = re.compile(
    r"""(?x)
        4 (?:\d{12}|\d{15}|\d{18})                                # Visa
      | (?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720) \d{12}  # Mastercard
      | 3[47] \d{13}                                              # American Express
      | 3(?:0[0-59]|[689]\d) \d{11,16}                            # Diners Club
      | 35(?:2[89]|[3-8]\d) \d{12,15}                             # JCB
      | 220[0-5] \d{12,15}                                        # Mir, Borica
      | (?:5[06-8]|6\d) \d{14,17}                                 # Discover, UnionPay, Maestro, Elo
      | (?:5018|5020|5038|5893|6304|6759|676[1-3]) \d{9,11}       # shorter Maestro
      | (?:8[12]\d\d|9792) \d{12}                                 # RuPay, UnionPay, Troy
    """
)
_FOUR_DIGITS = re.compile(r"(?a)\b(?!(?:0\d|1[0-2])[23]\d)\d{4}\b")  # other than an expiry, MMYY
_CARD_WORD = re.compile("(?i)card|visa|amex|[ck]art[aeã]|tarjeta|карт|卡|カード|카드")
_DOUBLED = str.maketrans("0123456789", "0246813579")

Span = tuple[int, int]


def without_cards(text: str) -> str:
    if not _RUN.search(text):
        return text
    parts = _OTHER_DIGITS.split(text)
    parts[::2] = [_RUN.sub(_run_without_cards, part) for part in parts[::2]]
    return "".join(parts)


def _run_without_cards(match: re.Match[str]) -> str:
    """A card may be any few groups of the run: an expiry date or another card can follow it."""
    run = match[0]
    cards = [m.span(1) for each in _GROUPINGS for m in each.finditer(run) if _is_card(m[1])]
    marked = _marked(run, cards)
    is_row = len(_FOUR_DIGITS.findall(marked)) > marked.count(_MARK)
    if is_row and not _CARD_WORD.search(match.string, max(0, match.start() - 40), match.start()):
        # In a long row of numbers, some four in a row pass by chance.
        return _marked(
            run, [(at, end) for at, end in cards if set(run[at:end]).isdisjoint(_SPACES)]
        )
    return marked


def _marked(run: str, cards: list[Span]) -> str:
    """Hide the digits of every card. Cards that overlap share one mark."""
    parts: list[str] = []
    marked_to = hidden_to = 0
    for start, end in sorted(cards, key=lambda card: (card[0], -card[1])):
        if start >= marked_to:
            parts += run[min(hidden_to, max(0, start - 1)) : start], _MARK
            marked_to = end
        hidden_to = max(hidden_to, end)
    return "".join(parts) + run[hidden_to:]


def _is_card(written: str) -> bool:
    digits = re.sub(_SEPARATOR, "", written)
    if not _NETWORKS.fullmatch(digits):
        return False
    return sum(map(int, digits[::-2] + digits[-2::-2].translate(_DOUBLED))) % 10 == 0
