"""Thanks, greetings and agreement in languages other than English. The lists are model-written."""

import re

from coldagent.text.words import folded

_SPACED = """
    danke dankeschön dank bitte hallo servus moin tschüss tschüs wiedersehen gut gute guten klar
    genau prima toll super perfekt schön verstanden verstehe stimmt richtig einverstanden ja nein
    gern gerne weiter ordnung bis_bald bis_später bis_dann bis_morgen wie_geht entschuldigung
    gracias hola adiós chao buenos buenas bueno bien vale perfecto genial claro entendido entiendo
    de_acuerdo de_nada por_favor hasta_luego hasta_pronto hasta_mañana qué_tal cómo_estás sí listo
    excelente estupendo exacto perdón sigue continúa
    merci bonjour bonsoir salut coucou revoir bonne accord parfait oui non compris entendu ça_va
    ça_marche bientôt à_plus à_demain plaît désolé exactement de_rien continue
    obrigado obrigada valeu olá oi tchau bom boa bem ótimo perfeito beleza legal certo entendi sim
    não até_logo até_mais até_amanhã desculpa combinado
    спасибо благодарю привет здравствуй здравствуйте пока свидания доброе добрый доброй спокойной
    хорошо отлично понятно понял поняла ясно ладно да нет конечно пожалуйста как_дела супер класс
    ок окей извини извините продолжай договорились
    ciao grazie buongiorno bedankt dziękuję teşekkürler شكرا مرحبا תודה धन्यवाद 감사합니다 안녕하세요
    ok okay
"""
_UNSPACED = """
    谢谢 謝謝 多谢 感谢 你好 您好 早上好 下午好 晚上好 早安 晚安 再见 再見 拜拜
    好的 好吧 太好了 很好 不错 太棒了 明白 知道了 懂了 没问题 没关系 不客气 对不起
    是的 收到 继续 辛苦 哈哈 嗯 非常 帮助 帮忙 ありがとう ございます ございました
    どうも おはよう こんにちは こんばんは おやすみ さようなら またね はい いいえ うん
    そうです なるほど わかりました 分かりました わかった 分かった 了解 承知 いいね
    いいです すごい すみません ごめん よろしく お願いします お疲れ様 助かり 大丈夫 元気
    続けて 本当に
"""
# These are no small talk by themselves, but may come with it.
FILLERS = frozenset(
    folded(
        """
        vielen hilfe morgen tag abend nacht klingt ayuda días tardes noches muchísimas amable suena
        beaucoup aide nuit journée soirée ajuda dia tarde noite tudo tá большое огромное помощь
        утро вечер ночи
        """
    ).split()
)


def _any_of(phrases: str) -> str:
    return "|".join(sorted(folded(phrases).split(), key=len, reverse=True)).replace("_", " ")


PHRASES = re.compile(rf"\b(?:{_any_of(_SPACED)})(?!\w)|{_any_of(_UNSPACED)}")
