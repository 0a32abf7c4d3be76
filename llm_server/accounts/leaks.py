"""What has come from a key, and so must end if that key has leaked. No I/O."""

from collections.abc import Sequence

from llm_server.store.accounts import Key

# The `made_by` of a key that was rotated as leaked on the command line.
BY_OPERATOR = "operator"
# The `made_by` of a key that was made in a sign-in session whose identity no key had linked.
BY_SIGN_IN = "sign-in"


def maker_id(key: Key) -> str:
    """Returns the value to record as `made_by` on anything that is made with this key.

    For a sign-in session, that is the key which linked the identity, or else BY_SIGN_IN.
    """
    return (key.made_by or BY_SIGN_IN) if key.session else key.meter


def descendants(leaked: Key, keys: Sequence[Key]) -> list[Key]:
    """Returns the keys that were made with the leaked key, directly or through other keys.

    Revoked and expired keys are included. Older keys that members made for themselves have no
    `made_by`. They are included if the leaked key belongs to the same member and could make keys.
    """
    makers, found = {leaked.meter}, dict[str, Key]()
    could_make = not leaked.limits and not leaked.people_tier
    while new := [
        key
        for key in keys
        if key.id not in found and key.meter != leaked.meter
        if key.made_by in makers
        or (could_make and key.own and not key.made_by and key.user == leaked.user)
    ]:
        found |= {key.id: key for key in new}
        makers |= {key.meter for key in new if not key.session}
    return list(found.values())
