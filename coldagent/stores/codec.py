"""Format 1: a record is one line of JSON that starts with its version and a unique id.

    {"v":1,"turn":"<id>","type":"human","data":{...}}     the message that opens a turn
    {"v":1,"step":"<id>","type":"ai","data":{...}}        any later message of it
    {"v":1,"note":"<id>",...}                             a conversation's header, or a profile
    {"v":1,"turn":"<id>","sealed":"<base64>"}             any of these, encrypted

`type` and `data` are LangChain's own message JSON, and its reader ignores the other keys.
"""

import base64
import copy
import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from pydantic import SecretStr
from pydantic_core import to_json

from coldagent.errors import ConfigError, StoreError
from coldagent.messages.content import repaired
from coldagent.runtime import require
from coldagent.stores.contract import mark_of

FORMAT = 1
_KEY_BYTES, _NONCE_BYTES = 32, 12
_PREFIX_KEYS = {"v", "turn", "step", "note"}
_SET_THE_KEY = "Add the key that it was written with to encryption_key"


def new_id() -> str:
    return os.urandom(8).hex()


def unreadable(
    problem: str = "is damaged", remedy: str = "Restore it, or discard it with memory.forget()"
) -> StoreError:
    return StoreError(f"A stored record {problem}. Nothing was changed. {remedy}.")


class Codec:
    """A codec turns dicts into records and back, encrypting with AES-256-GCM if it has keys."""

    def __init__(self, keys: Sequence[SecretStr] = ()) -> None:
        secrets = [_key_bytes(key) for key in keys]
        self.fingerprint = hashlib.sha256(b"".join(secrets)).digest()
        self._ciphers: list[Any] = []
        self._trusts_plain = False
        if secrets:
            aead = require("cryptography.hazmat.primitives.ciphers.aead", "encryption")
            self._ciphers = [aead.AESGCM(secret) for secret in secrets]

    def trusting(self, plain: bool) -> "Codec":
        """A copy that, if `plain`, reads unencrypted records even though it has keys."""
        other = copy.copy(self)
        other._trusts_plain = plain
        return other

    def encode(
        self, kind: Literal["turn", "step", "note"], id_: str, body: dict[str, Any], place: str
    ) -> bytes:
        """`place` is authenticated: a sealed record moved anywhere else does not open."""
        prefix = f'{{"v":{FORMAT},"{kind}":"{id_}"'.encode()
        if "v" in body:  # a decoded record still has its old version and id
            body = {key: value for key, value in body.items() if key not in _PREFIX_KEYS}
        plain = to_json(repaired(body), bytes_mode="base64", serialize_unknown=True)
        if not self._ciphers:
            return b"%b,%b" % (prefix, plain[1:])
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + self._ciphers[0].encrypt(nonce, plain, mark_of(prefix) + place.encode())
        return b'%b,"sealed":"%b"}' % (prefix, base64.b64encode(sealed))

    def decode(self, record: bytes, place: str) -> dict[str, Any]:
        try:
            fields: dict[str, Any] = json.loads(record.decode())
            if fields.get("v", FORMAT) != FORMAT:
                raise unreadable("has a newer format", "Upgrade coldagent")
            if "sealed" in fields:
                sealed = base64.b64decode(fields.pop("sealed"))
                return {**fields, **self._open(sealed, mark_of(record) + place.encode())}
        except (AttributeError, RecursionError, TypeError, ValueError):
            raise unreadable() from None
        if self._ciphers and not self._trusts_plain:
            # Otherwise anyone who can write to the store could put words in a user's mouth.
            raise unreadable(
                "is not encrypted, but encryption_key is set",
                "If it is yours, seal it with memory.rekey(user, from_plain=True)",
            )
        return fields

    def _open(self, sealed: bytes, bound_to: bytes) -> Any:
        if not self._ciphers:
            raise unreadable("is encrypted, but no encryption_key is set", _SET_THE_KEY)
        from cryptography.exceptions import InvalidTag

        for cipher in self._ciphers:
            with suppress(InvalidTag):
                plain = cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], bound_to)
                return {**json.loads(plain.decode()), "old_key": cipher is not self._ciphers[0]}
        raise unreadable(
            "does not open with this encryption_key, or was altered or moved", _SET_THE_KEY
        )


def _key_bytes(key: SecretStr) -> bytes:
    with suppress(ValueError):
        text = key.get_secret_value().strip().rstrip("=") + "="
        if len(secret := base64.b64decode(text, b"-_", validate=True)) == _KEY_BYTES:
            return secret
    raise ConfigError(
        f"chat_memory.encryption_key: must be {_KEY_BYTES} bytes in URL-safe base64. Make one "
        'with: python -c "import secrets; print(secrets.token_urlsafe(32))"'
    )
