"""What some models refuse, and the change that makes a request fit such a model.

No engine tells these things beforehand. A quirk is found when the engine refuses a request, and
takes it after the change. From then on the change is made at once, until that engine restarts.
Those here are about messages; field_quirks.py has those about single fields.
"""

import math
from collections.abc import Iterator
from enum import StrEnum
from itertools import takewhile

from llm_server.policy.changes import Changes
from llm_server.policy.content import as_parts, note_for
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json


class Quirk(StrEnum):
    """One thing that a model's template or engine refuses."""

    ONE_SYSTEM = "one_system"  # a system message that is not the first
    NO_SYSTEM = "no_system"
    NO_IMAGES = "no_images"
    NO_TOOLS = "no_tools"  # no change helps, but another engine of the model may take them
    # An earlier image is broken, or there are too many. This is true of one request, not of the
    # model.
    OLD_IMAGES = "old_images"


_REPORTS = {
    Quirk.ONE_SYSTEM: ("messages[].role", "later system messages merged, or sent as user text"),
    Quirk.NO_SYSTEM: ("messages[].role", "system messages sent as user text"),
    Quirk.NO_IMAGES: ("messages[].content", "an image replaced by a note"),
    Quirk.OLD_IMAGES: ("messages[].content", "earlier images replaced by a note"),
}


def adapt(quirk: Quirk, fields: Json, new_images: int, most_images: int = 0) -> Json:
    """The fields that must change for this quirk. Empty if all is well."""
    if quirk is Quirk.NO_TOOLS:
        return {}
    messages = fields.get("messages", [])
    if quirk is Quirk.NO_IMAGES and new_images:
        raise invalid("messages", "this model takes text only, and your last message has an image")
    if quirk in (Quirk.NO_IMAGES, Quirk.OLD_IMAGES):
        kept = max(new_images, images_to_keep(messages, most_images))
        too_many = _count_images(messages) > kept
        return {"messages": without_images(messages, kept)} if too_many else {}
    first = 1 if quirk is Quirk.ONE_SYSTEM else 0
    if any(message["role"] == "system" for message in messages[first:]):
        return {"messages": _recast(messages, keep_first=quirk is Quirk.ONE_SYSTEM)}
    return {}


def report(quirk: Quirk, changes: Changes) -> None:
    changes.change(*_REPORTS[quirk])


def images_in(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        if isinstance(message["content"], list):
            yield from (part for part in message["content"] if part["type"] == "image_url")


def _count_images(messages: list[Json]) -> int:
    return sum(1 for _ in images_in(messages))


def images_to_keep(messages: list[Json], most: int) -> int:
    """Old images go many at a time, since each change costs the engine's cache of all after it.

    Those that the model has not seen yet stay, as far as they fit.
    """
    count, step = _count_images(messages), max(most // 2, 1)
    unseen = list(takewhile(lambda one: one["role"] != "assistant", reversed(messages)))
    dropped = math.ceil(max(count - most, 0) / step) * step
    return max(count - dropped, min(_count_images(unseen), most))


def without_images(messages: list[Json], keep_last: int) -> list[Json]:
    images = list(images_in(messages))
    dropped = set(map(id, images[: len(images) - keep_last]))

    def rebuilt(parts: list[Json]) -> list[Json]:
        return [note_for("an image") if id(part) in dropped else part for part in parts]

    return [
        {**one, "content": rebuilt(one["content"])} if isinstance(one["content"], list) else one
        for one in messages
    ]


def _recast(messages: list[Json], keep_first: bool) -> list[Json]:
    """A later system message stays where it is, since moving it up would void the prefix cache.

    It joins the user's message beside it, because such templates also want roles to alternate.
    """
    groups: list[tuple[str, list[Json]]] = []
    for message in messages:
        role = message["role"]
        opens = keep_first and (not groups or groups[-1][0] == "system")
        new_role = "user" if role == "system" and not opens else role
        joins = groups and groups[-1][0] == new_role
        if joins and "system" in (role, groups[-1][1][-1]["role"]):
            groups[-1][1].append(message)
        else:
            groups.append((new_role, [message]))
    return [{**group[0], "role": role, "content": joined_content(group)} for role, group in groups]


def joined_content(messages: list[Json]) -> str | list[Json]:
    contents = [message["content"] for message in messages]
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    return [part for content in contents for part in as_parts(content)]
