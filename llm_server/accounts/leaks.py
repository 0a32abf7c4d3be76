"""What has come from a key, and so must end if that key has leaked. No I/O."""

from collections.abc import Sequence

from llm_server.store.accounts import Key

BY_OPERATOR = "operator"  # as `made_by`: on the command line
BY_SIGN_IN = "sign-in"  # as `made_by`: in a sign-in with which its user joined


def maker_id(key: Key) -> str:
    """The `made_by` of what is made with this key. A sign-in counts as the key that linked it."""
    return (key.made_by or BY_SIGN_IN) if key.session else key.meter


def descendants(leaked: Key, keys: Sequence[Key]) -> list[Key]:
    """All that were made with it, or with one of those, and so on. Some may have ended already.

    A member's own key whose maker was not recorded may have come from any uncapped key of theirs.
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
