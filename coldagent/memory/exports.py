"""A conversation as JSON."""

from dataclasses import asdict
from typing import Any

from langchain_core.messages import message_to_dict

from coldagent.memory.note import Note
from coldagent.memory.turns import Turn


def exported_form(turns: list[Turn], note: Note) -> dict[str, Any]:
    """`messages` is the whole transcript, and `turns` says how many of them each turn has."""
    return {
        "title": note.title or None,
        "opening": note.opening or None,
        "summary": note.summary.text if note.summary else None,
        "messages": [message_to_dict(message) for turn in turns for message in turn.messages],
        "turns": [_turn_form(turn) for turn in turns],
    }


def _turn_form(turn: Turn) -> dict[str, Any]:
    return {
        "id": turn.id,
        "created_at": turn.created_at and turn.created_at.isoformat(),
        "status": turn.status,
        "metadata": turn.metadata,
        "usage": asdict(turn.usage),
        "length": len(turn.messages),
        **({"request": turn.request} if turn.request else {}),
    }
