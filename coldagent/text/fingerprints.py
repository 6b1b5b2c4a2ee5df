"""Recognising a question or a call's arguments when only their redacted form is stored.

Two addresses both redact to "[email]", so the redacted form cannot tell them apart. A fingerprint
is a salted hash of the real value. It is slow to compute, so that it is slow to guess from.
"""

import hashlib
import json
import os


def fingerprint(real: object, redacted: object) -> str:
    """A salted hash of `real`, or an empty string if redaction changed nothing."""
    return "" if real == redacted else _hashed(real, os.urandom(16).hex())


def is_same(value: object, stored: object, stored_fingerprint: str) -> bool:
    """Whether `value` is what was stored, or what that was before it was redacted."""
    if value == stored:
        return True
    salt = stored_fingerprint.partition(":")[0]
    return bool(salt) and _hashed(value, salt) == stored_fingerprint


def _hashed(value: object, salt: str) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    digest = hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**11, r=8, p=1, dklen=16)
    return f"{salt}:{digest.hex()}"
