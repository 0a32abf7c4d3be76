"""A request's id ends in a tag that tells us, and nobody else, whose it was.

So an abuse report can be traced long after its receipt is gone, and nothing has to be stored.
"""

import re
from hashlib import blake2b

_RANDOM_DIGITS = 16


def tagged(request_id: str, user: str, secret: bytes, created: int = 0) -> str:
    """Replaces the end of a request id with a keyed hash that identifies its user.

    `created` is when the account was made. It tells a deleted user from a later one of the same
    name.
    """
    start, whose = request_id[:_RANDOM_DIGITS], f"{user} {created}" if created else user
    return start + blake2b(f"{start} {whose}".encode(), digest_size=4, key=secret).hexdigest()


def request_id_in(text: str) -> str | None:
    """Also from a reply's id, such as chatcmpl-ID or resp_ID."""
    found = re.search(r"(?<![0-9a-f])[0-9a-f]{24}", text.lower())
    return found[0] if found else None
