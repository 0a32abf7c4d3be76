"""Who a request is from. Limits, bounds, salts, files and receipts all take their key from this."""

from dataclasses import dataclass

from llm_server.protocol.errors import invalid
from llm_server.store.accounts import hash_secret, id_of_hash

FRONT_END_SHARES = 4  # a front end may take as much of a process as this many of its people


def person_hash(front_end: str, name: str) -> str:
    """Do not change its form: stored accounts and counters have ids that are made from it."""
    return hash_secret(f"{front_end} {name}")


@dataclass(frozen=True, slots=True)
class Who:
    """Three ids. For a member who uses their own key, they are the same."""

    payer: str  # the account of the key. It has the place in line, and the usage
    actor: str | None  # whoever sent it; None if a front end has not said whom it acts for
    owner: str | None  # the account whose files and kept responses it may use, if any

    @classmethod
    def member(cls, account: str) -> "Who":
        return cls(account, account, account)

    @classmethod
    def behind(cls, front_end: str, name: str | None, owner: str | None = None) -> "Who":
        actor = None if name is None else f"person:{id_of_hash(person_hash(front_end, name))}"
        return cls(front_end, actor, owner)

    @property
    def person(self) -> str | None:
        """The actor, if that is somebody behind a front end."""
        return None if self.actor == self.payer else self.actor

    @property
    def sender(self) -> str:
        """The narrowest id that is known."""
        return self.actor or self.payer

    @property
    def bounds(self) -> dict[str, int]:
        """The ids under which it counts against a process's bounds, and how many each may take.

        A front end is bounded too, since it could otherwise make up people to get more.
        """
        if self.actor == self.payer:
            return {self.payer: 1}
        return ({self.actor: 1} if self.actor else {}) | {self.payer: FRONT_END_SHARES}

    def needs_owner(self) -> str:
        if self.owner is None:
            cause = "a front end must name the person: in `user`, or in the header X-End-User"
            raise invalid("user", cause)
        return self.owner
