"""What the ranker knows of English."""

import re
from calendar import monthrange
from collections.abc import Iterator
from datetime import date

STOP_WORDS = frozenset(
    """
    a about after again all also am an and any are aren as at be because been before being both but
    by can could couldn d did didn do does doesn doing don during each for from had has have having
    he her here hers herself him himself his how i if in into is isn it its itself just ll m many me
    might more most much my myself no not of off on once only or other our ours out over re s same
    shall she should so some such t than that the their theirs them then there these they this those
    through to too up us ve very was wasn we were what when where which while who whom whose why
    will with would wouldn you your yours yourself
    """.split()  # noqa: SIM905
)
# A message of only these words skips recall, unless the user asks about themselves.
PLEASANTRIES = """
    absolutely afternoon agree ah aha ahead alright amazing anyway appreciate awesome bad brilliant
    bye care carry catch cheers clear continue cool correct course day definitely done elaborate
    enough evening exactly excellent explain fair fantastic fine funny get glad go good goodbye
    goodnight got gotcha great ha haha hello help helpful hey hi hm hmm huh idea indeed interesting
    k keep kind later let like lol look lot love lovely make maybe mean mind moment morning neat
    never next nice night nope noted now np oh ok okay one oops perfect please point problem proceed
    really right say sec second see sense soon sorry sound super sure sweet take talk tell thank
    thing think thx today tomorrow totally true try ty uh um understand understood wait welcome well
    whoa wonderful work worry wow yay yeah yep yes yup
    bonjour ciao danke gracias grazie hallo hola merci obrigado спасибо 你好 好的 谢谢 ありがとう
"""
# The stemmer joins regular forms only.
IRREGULAR = dict(
    pair.split(">")
    for pair in """
    ate>eat became>become began>begin bought>buy broke>break brought>bring built>build came>come
    caught>catch children>child chose>choose chosen>choose drew>draw drove>drive felt>feel flew>fly
    found>find gave>give given>give gone>go got>get grew>grow heard>hear held>hold kept>keep
    knew>know lost>lose made>make meant>mean met>meet paid>pay ran>run said>say sang>sing saw>see
    seen>see sent>send sold>sell spent>spend spoke>speak taken>take taught>teach thought>think
    told>tell took>take went>go won>win wore>wear written>write wrote>write
    """.split()  # noqa: SIM905
)
FIRST_PERSON = frozenset(("i", "my", "me", "we", "our"))
TIME_WORDS = frozenset(
    """
    ago friday last monday month months next recently saturday since sunday thursday today tomorrow
    tonight tuesday wednesday week weekend weeks year years yesterday
    """.split()  # noqa: SIM905
)
ASKS_ABOUT_SELF = re.compile(r"\b(wh\w+|how|did|do|have|am)\b[^.!?]{0,40}\b(i|me|my|we|our)\b")
ASKS_WHEN = re.compile(r"\b(when|how long|(what|which) (date|day|month|year)|how many days)\b")

_MONTHS = "january february march april may june july august september october november december"
_NUMBERS = {
    name: number for number, month in enumerate(_MONTHS.split(), 1) for name in (month, month[:3])
}
_DAY = r"\b(\d\d?)(?:st|nd|rd|th)?\b"
_WRITTEN = re.compile(
    rf"(?:{_DAY} (?:of )?)?\b({'|'.join(_NUMBERS)})\b\.?(?: {_DAY})?(?:,? ?(?:of )?(\d{{4}}))?"
)
_ISO = re.compile(r"\b(\d{4})-(\d\d)-(\d\d)\b")
_DAY_FIRST = re.compile(r"\b(\d\d?)[./](\d\d?)[./](\d{4})\b")


def related_stems(stem: str) -> list[str]:
    """The stem, and any twin: "allergy" gives "allergi", but "allergic" gives "allerg"."""
    root = stem.removesuffix("i")
    return [root, f"{root}i"] if len(root) > 5 and root.isalpha() else [stem]


def periods_in(text: str, years: range) -> Iterator[tuple[int, int]]:
    """The first and last ordinal of each day or month that the lower-case text names."""
    named = [tuple(map(int, parts)) for parts in _ISO.findall(text)]
    for one, other, year in _DAY_FIRST.findall(text):  # either may be the month
        named += [(int(year), int(other), int(one)), (int(year), int(one), int(other))]
    for before, month, after, year in _WRITTEN.findall(text):
        if before or after or year or len(month) > 3:  # alone, "may" is a verb and "jan" a name
            day = int(before or after or 0)
            named += [(each, _NUMBERS[month], day) for each in ([int(year)] if year else years)]
    for year, month, day in named:
        if year and 1 <= month <= 12 and day <= (last := monthrange(year, month)[1]):
            yield (
                date(year, month, day or 1).toordinal(),
                date(year, month, day or last).toordinal(),
            )
