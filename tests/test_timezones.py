"""Dates are the user's own."""

import asyncio
import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from coldagent import RequestError
from tests.support.helpers import exchanges, scripted, sent

EVERYWHERE = {"recall": {"scope": "user"}}
# At any moment, one of these has another date than UTC.
ZONES = ["Pacific/Kiritimati", "Etc/GMT+12"]


def test_what_was_said_at_six_in_shanghai_keeps_its_date_in_a_store_and_an_export():
    agent, _ = scripted(memory=EVERYWHERE)
    at = datetime(2025, 3, 14, 6, tzinfo=ZoneInfo("Asia/Shanghai"))
    agent.memory.history("ada", "old").add_messages(exchanges("I live in Pudong"), at=at)
    other, _ = scripted(memory=EVERYWHERE)
    other.memory.restore(json.loads(json.dumps(agent.memory.export("ada"))))
    for each in agent, other:
        assert "[2025-03-14]\nUser: I live in Pudong" in sent(each, "Where do I live?", "ada")


@pytest.mark.parametrize("zone", [*ZONES, None])
def test_quotes_and_templates_have_the_users_date(zone):
    agent, _ = scripted(["Noted"] * 3, memory=EVERYWHERE, system_template="It is {{date}}.")
    today = datetime.now(ZoneInfo(zone) if zone else UTC).date()
    agent.chat("I live in Oslo", "ada", conversation="a", timezone=zone)
    list(agent.chat_stream("I live by a lake", "ada", conversation="b", timezone=zone))
    asyncio.run(
        agent.achat({"user_message": "I live alone", "timezone": zone}, "ada", conversation="c")
    )
    system, question = agent.preview("Where do I live?", "ada", timezone=zone).messages
    assert system.text == f"It is {today}."
    assert question.text.startswith(f"Today is {today}.\n<earlier_in_conversation>\n[{today}]\n")
    assert question.text.count("\n[") == 1
    assert question.text.count("User: I live") == 3


@pytest.mark.parametrize("zone", ["Mars/Olympus", "Europe", "", "../x", 8, ["UTC"]])
def test_an_unknown_zone_is_refused(zone):
    agent, _ = scripted()
    with pytest.raises(RequestError, match="timezone"):
        agent.chat("Hello", timezone=zone)
