"""Whether a text's writer speaks of themselves."""

import re

from coldagent.text.words import folded

_ENGLISH = frozenset(("i", "me", "my", "mine", "myself", "we", "us", "our", "ours"))
# Spanish and Portuguese leave the pronoun out, so their commonest verbs are here too.
_OTHERS = frozenset(
    folded(
        """
        ich mich mir mein meine meinem meinen meiner meines wir uns unser unsere unserem unseren
        yo mi mis mío mía conmigo nos nosotros nuestro nuestra nuestros nuestras soy estoy tengo
        quiero puedo debo necesito vivo dije hablamos
        je j moi mon ma mes nous notre
        eu mim meu meus minha minhas comigo nosso nossa nossos nossas sou estou tenho quero posso
        devo moro falei falamos
        я меня мне мной мой моя моё моего моей моему моём мою моих моим мы нас нам наш наша наши
        """
    ).split()
)
_UNSPACED = re.compile("我|咱|私|僕|俺|わたし|あたし|ぼく|うちの|自分")
# In English, "soy", "EU" and "Notre Dame" are not the writer.
_ONLY_ENGLISH = frozenset(("the", "is", "are", "of", "what", "how", "and", "with", "for", "does"))
_WORD = re.compile(r"\w+")
_NOT_A_PRONOUN = re.compile(r"\bUS\b|\b[Ii][./]\w")  # the country, "i.e." and "I/O"


def is_first_person(text: str) -> bool:
    words = set(_WORD.findall(folded(_NOT_A_PRONOUN.sub(" ", text))))
    if words & _ENGLISH or _UNSPACED.search(text):
        return True
    return bool(words & _OTHERS) and not words & _ONLY_ENGLISH
