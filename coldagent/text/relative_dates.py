"""Times such as "yesterday" and "three days ago" in a question.

dateparser reads the phrases. It is not asked to find them: it takes "we" for Wednesday.
"""

import re
from calendar import monthrange
from collections.abc import Iterator
from datetime import date, datetime, time

# dateparser knows number words in only some of these languages.
_NUMBERS = {
    word: str(number)
    for number, words in enumerate(
        (
            "a one einem einer un una une um uma один одну 一",
            "two zwei dos deux dois duas два две 二 两",
            "three drei tres trois três три 三",
            "four vier cuatro quatre quatro четыре 四",
            "five fünf cinco cinq пять 五",
            "six sechs seis шесть 六",
            "seven sieben siete sept sete семь 七",
            "eight acht ocho huit oito восемь 八",
            "nine neun nueve neuf nove девять 九",
            "ten zehn diez dix dez десять 十",
        ),
        1,
    )
    for word in words.split()
}
_COUNT = rf"(?<![\d十])(?P<count>\d{{1,3}}|{'|'.join(_NUMBERS)})"
_PHRASES = {
    "english": rf"\b(?:(?:day before )?yesterday|(?<!the )last (?:week|month|year)"
    rf"|{_COUNT} (?:day|week|month|year)s? ago|(?P<now>today|this (?:week|month)))\b",
    "german": rf"\b(?:(?:vor)?gestern|letzte woche|letzten monat|letztes jahr"
    rf"|vor {_COUNT} (?:tag|woche|monat|jahr)e?n?|(?P<now>heute|diese woche))\b",
    "spanish": rf"\b(?:(?:ante)?ayer|la semana pasada|el (?:mes|año) pasado"
    rf"|hace {_COUNT} (?:día|semana|mes|año)e?s?|(?P<now>hoy|esta semana))\b",
    "french": rf"\b(?:(?:avant-)?hier|la semaine dernière|le mois dernier|l'année dernière"
    rf"|il y a {_COUNT} (?:jour|semaine|mois|an)s?|(?P<now>aujourd'hui|cette semaine))\b",
    "portuguese": rf"\b(?:(?:ante)?ontem|semana passada|(?:mês|ano) passado"
    rf"|há {_COUNT} (?:dia|semana|mês|mese|ano)s?|(?P<now>hoje|esta semana))\b",
    "russian": rf"\b(?:(?:поза)?вчера|на прошлой неделе|в прошлом (?:месяце|году)"
    rf"|{_COUNT} (?:день|дня|дней|недел[юиь]|месяц|месяца|месяцев|года?|лет) назад"
    r"|(?P<now>сегодня|на этой неделе))\b",
    "chinese": rf"昨天|前天|上周|上个月|去年|{_COUNT}(?:天|周|个月|年)前|(?P<now>今天|本周)",
    "japanese": rf"一?昨日|先週|先月|{_COUNT}(?:日|週間|か月)前|(?P<now>今日|今週)",
}
_PATTERNS = {language: re.compile(pattern) for language, pattern in _PHRASES.items()}
_CODES = dict(zip(_PHRASES, ("en", "de", "es", "fr", "pt", "ru", "zh", "ja"), strict=True))
# With a time, these words ask for its conversations. They are not the subject.
_TALKING = re.compile(
    r"\b(?:(?:talk|discuss|chat|conversation|gesprochen|besprochen|geredet|habl[aáéó]|parl[ée]"
    r"|discut|fal[aeo]|convers[aeo]|говорил|обсужда)\w{0,4}|say|said|tell|told|ask|asked"
    r"|speak|spoke)\b|聊天?|讨论|[谈说]|話"
)
_MOST_PHRASES = 5


def split_times(text: str, languages: list[str]) -> tuple[str, list[tuple[str, str]]]:
    """The subject of a question, and each relative time in it with the code of its language."""
    times: list[tuple[str, str]] = []
    rest = text.lower().replace("’", "'")
    for language, pattern in _PATTERNS.items():
        # "hier" is "yesterday" in French, but "here" in German.
        if language == "french" and language not in languages:
            continue
        for match in list(pattern.finditer(rest)):
            # "What shall I cook today?" is not about what was said today.
            if match["now"] and not _TALKING.search(rest):
                continue
            phrase = match[0]
            rest = rest.replace(phrase, " ", 1)
            if count := match["count"]:
                start, end = (at - match.start() for at in match.span("count"))
                phrase = phrase[:start] + _NUMBERS.get(count, count) + phrase[end:]
            times.append((phrase, _CODES[language]))
    return (_TALKING.sub(" ", rest), times[:_MOST_PHRASES]) if times else (text, [])


def periods_of(times: list[tuple[str, str]], today: date) -> Iterator[tuple[int, int]]:
    """The first and last ordinal of each time's day, week, month or year."""
    for phrase, code in times:
        from dateparser.date import DateDataParser  # slow to import, and seldom needed

        settings = {"RELATIVE_BASE": datetime.combine(today, time(12)), "TIMEZONE": "UTC"}
        found = DateDataParser([code], settings=settings).get_date_data(phrase)
        if not (day := found.date_obj):
            continue
        first, days = day.toordinal(), 1
        if found.period == "week":
            first, days = first - day.weekday(), 7
        elif found.period == "month":
            first, days = first - day.day + 1, monthrange(day.year, day.month)[1]
        elif found.period == "year":
            first = date(day.year, 1, 1).toordinal()
            days = date(day.year, 12, 31).toordinal() - first + 1
        yield first, first + days - 1
