"""The sentences here are model-written."""

import pytest

from coldagent.recall.signals import Question


@pytest.mark.parametrize(
    ("personal", "general"),
    [
        ("Where do I live?", "Is soy grown in the EU or the US?"),
        ("What's my name?", "Explain async I/O."),
        ("Wie heißt meine Katze?", "Wie hoch ist der Eiffelturm?"),
        ("¿Qué alergia tengo?", "¿Cuál es la capital de Mongolia?"),
        ("Où est-ce que j'habite ?", "Qui a écrit Candide ?"),
        ("Qual é o meu nome?", "Qual é a capital do Peru?"),
        ("Как зовут мою кошку?", "Кто написал эту книгу?"),
        ("我的猫叫什么？", "蒙古的首都是哪里？"),
        ("私の猫の名前は？", "モンゴルの首都は？"),
    ],
)
def test_a_question_knows_whether_it_is_about_its_writer(personal, general):
    assert Question.of(personal).is_first_person
    assert not Question.of(general).is_first_person
