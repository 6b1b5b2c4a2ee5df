"""Thanks, greetings and agreement in languages other than English. The lists are model-written."""

import re

from coldagent.text.words import folded

_SPACED = """
    danke dankeschön dank bitte hallo servus moin tschüss tschüs wiedersehen gut gute guten klar
    genau prima toll super perfekt schön verstanden verstehe stimmt richtig einverstanden ja nein
    gern gerne weiter ordnung bis_bald bis_später bis_dann bis_morgen wie_geht entschuldigung
    passt schönen schönes ach_so aha alles_gute kein_problem macht_nichts wunderbar klasse spitze
    natürlich sicher schade grüß_dich grüße mach_s_gut hilfreich interessant lieb nett cool
    gracias hola adiós chao buenos buenas bueno bien vale perfecto genial claro entendido entiendo
    de_acuerdo de_nada por_favor hasta_luego hasta_pronto hasta_mañana qué_tal cómo_estás sí listo
    excelente estupendo exacto perdón sigue continúa
    nos_vemos hasta_la_próxima no_pasa_nada no_hay_problema por_supuesto lo_siento ya_veo dale
    estupenda fantástico maravilloso increíble interesante saludos igualmente cuídate jaja
    merci bonjour bonsoir salut coucou revoir bonne accord parfait oui non compris entendu ça_va
    ça_marche bientôt à_plus à_demain plaît désolé exactement de_rien continue
    pas_de_souci pas_de_problème noté je_vois bien_sûr génial nickel impeccable formidable gentil
    intéressant pardon volontiers à_la_prochaine tant_pis voilà ouais bravo
    obrigado obrigada valeu olá oi tchau bom boa bem ótimo perfeito beleza legal certo entendi sim
    não até_logo até_mais até_amanhã desculpa combinado
    de_nada sem_problemas pode_ser com_certeza até_breve maravilha bacana perfeita ótima exato
    interessante abraço falou kkk
    спасибо благодарю привет здравствуй здравствуйте пока свидания доброе добрый доброй спокойной
    хорошо отлично понятно понял поняла ясно ладно да нет конечно пожалуйста как_дела супер класс
    ок окей извини извините продолжай договорились
    круто здорово замечательно прекрасно верно точно согласен согласна ага угу интересно удачи
    до_встречи до_завтра не_за_что без_проблем всего_доброго спс простите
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
    続けて 本当に 原来如此 没事 好啊 好呀 行吧 可以的 当然 没错 厉害 真棒 回头见
    明天见 下次见 抱歉 不好意思 麻烦你 有道理 哦 嗨 そうか そうだね 確かに 素晴らしい
    完璧 感謝 失礼します また明日 じゃあね 問題ない オッケー どういたしまして
    かしこまりました もちろん
"""
# These are no small talk by themselves, but may come with it.
FILLERS = frozenset(
    folded(
        """
        vielen hilfe morgen tag abend nacht klingt ayuda días tardes noches muchísimas amable suena
        beaucoup aide nuit journée soirée ajuda dia tarde noite tudo tá большое огромное помощь
        утро вечер ночи mil día buen wochenende echt wirklich idee idea idée ideia vraiment mille
        """
    ).split()
)


def _any_of(phrases: str) -> str:
    return "|".join(sorted(folded(phrases).split(), key=len, reverse=True)).replace("_", " ")


THANKS = re.compile(r"\b(?:danke?|gracias|agradezco|merci|obrigad\w+|valeu|спасибо|благодарю)\b")
PHRASES = re.compile(rf"\b(?:{_any_of(_SPACED)})(?!\w)|{_any_of(_UNSPACED)}")
