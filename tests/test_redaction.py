"""What `redact: true` removes, and what it leaves."""

import pytest

from tests.support.helpers import scripted, stored


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("mail o'neil+x@mail.example.co.uk, or josé@exämple.de.", "mail [email], or [email]."),
        ("card 4111 1111 1111 1111 12/29", "card [card number] 12/29"),
        ("4111-1111-1111-1111 378282246310005!", "[card number] [card number]!"),
        ("卡号4111111111111111。", "卡号[card number]。"),
        ("order 4111111111111112 at 1735689600000", None),
        ("key=sk-proj-" + "a1B2" * 8 + " ok", "key=[api key] ok"),
        ("AKIA" + "A1" * 8 + " ghp_" + "x" * 36, "[api key] [api key]"),
        ("Authorization: Bearer " + "t0k" * 9, "Authorization: [api key]"),
        ('{"api_key": "' + "9f" * 16 + '"}', '{"api_key": "[api key]"}'),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY----- hm", "[api key] hm"),
        ("我的邮箱是ada@example.com请联系", "我的邮箱是[email]请联系"),
        (r"to:\nada@example.com key:\nsk-" + "a1" * 9, r"to:\n[email] key:\n[api key]"),
        (r'"{\"api_key\": \"' + "9f" * 16 + r'\"}"', r'"{\"api_key\": \"[api key]\"}"'),
        ("a task-management-application-overview, @home", None),
    ],
)
def test_the_built_in_kinds(text, kept):
    agent, model = scripted(["ok"], memory={"redact": True})
    agent.chat(text)
    assert (model.prompts[0][0].text, stored(agent)[0]) == (text, kept or text)
