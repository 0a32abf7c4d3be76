"""Turns what a provider says of a person into an account, and keeps that true."""

import logging
import time
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count

from llm_server.accounts.keys import new_key
from llm_server.accounts.providers import Profile, Provider, ProviderError
from llm_server.accounts.standing import is_usable, refuse_if_banned
from llm_server.accounts.users import change_account, declared_keys
from llm_server.accounts.values import Clock, missing
from llm_server.config.settings import Config, SignIn
from llm_server.config.text import tidy_name
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.store.accounts import (
    Accounts,
    ConflictError,
    Identity,
    IdentityTakenError,
    Key,
    NameTakenError,
    User,
    has_passed,
    hash_secret,
)
from llm_server.store.belongings import Belongings
from llm_server.store.core import Store
from llm_server.store.ledger import LONGEST_PERIOD_DAYS, Ledger
from llm_server.store.sign_ins import SignInTokens

SESSION_SECONDS = 12 * 3600
MAX_SESSIONS = 10

_log = logging.getLogger(__name__)


def tier_for(profile: Profile, settings: SignIn) -> str | None:
    """Returns the tier that this person's groups map to, or None if they may not sign in."""
    if profile.groups is None:
        return None
    # Keycloak writes a group as a path, such as /staff.
    groups = {one.casefold() for group in profile.groups for one in (group, group.lstrip("/"))} - {
        "*"
    }
    fitting = (tier for group, tier in settings.tiers.items() if group.casefold() in groups)
    return next(fitting, settings.tiers.get("*"))


class UnconfirmedError(ApiError):
    """A sign-in would do something that the person must agree to first."""

    def __init__(self, question: str, verb: str) -> None:
        super().__init__(409, "confirmation_needed", question)
        self.verb = verb


class Identities:
    """Signs people in, links accounts, and asks the providers again."""

    def __init__(
        self,
        store: Store,
        config: Config,
        record: Callable[[str, Json, str], None],
        clock: Clock = time.time,
    ) -> None:
        self._clock = clock
        self._accounts = Accounts(store)
        self._tokens = SignInTokens(store)
        self._ledger = Ledger(store)
        self._belongings = Belongings(store)
        self._config = config
        self._record = record

    def sign_in(
        self,
        provider: Provider,
        profile: Profile,
        token: Json,
        link_to: str | None,
        linked_by: str | None = None,
        confirmed: bool = False,
    ) -> str:
        """Returns the secret of a new session. `link_to` is the id of an account that exists."""
        settings, tier = provider.settings, tier_for(profile, provider.settings)
        identity_id = hash_secret(f"{provider.realm} {profile.subject}")[:32]
        user = self._accounts.with_identity(identity_id)
        if user:
            refuse_if_banned(user, self._clock())
            if link_to in (None, user.id):
                user = self._apply(user.id, profile, settings)
            elif tier:
                self._give_up_second_account(user, str(link_to), settings, confirmed)
                user = None
        if tier is None:
            message = f"Your {settings.title} account is not in the group that this server is for."
            message += profile.hint
            raise ApiError(403, "access_ended", message)
        if user is None and not (link_to or confirmed) and self._accounts.was_parted(identity_id):
            question = (
                f"Your {settings.title} account was unlinked when a key was replaced as leaked. "
                "To get your account back, sign in with its new key, and link again. "
                "Or start another account."
            )
            raise UnconfirmedError(question, "Start another account")
        if user is None:
            name = tidy_name(profile.name[:128]) or "member"
            identity = Identity(
                identity_id, settings.name, profile.subject, name, tier, int(self._clock())
            )
            identity = replace(identity, linked_by=linked_by)
            # An identity that was linked and unlinked again returns to the account that it had.
            # A new one each time would be a new quota each time.
            closed = None if link_to else self._accounts.closed_by(identity_id)
            target = closed.id if closed else link_to
            try:
                user = self._link(target, identity) if target else self._join(identity, profile)
            except IdentityTakenError:
                raise _taken(settings) from None
            details = {"user": user.name, "provider": settings.name, "tier": tier}
            self._record("sign_in/link" if link_to else "sign_in/join", details, user.name)
        self._keep(user.id, token, settings)
        self._tokens.recheck_in(user.id, settings.recheck_seconds)
        return self._open_session(user.id)

    def sign_out(self, key: Key) -> None:
        if key.session:
            change_account(
                self._accounts,
                key.user,
                lambda user: (_present(user), [replace(key, revoked=True)]),
            )

    def recheck_due(self, providers: Callable[[str], Provider]) -> None:
        while identifier := self._tokens.claim_due():
            user = self._accounts.user(identifier)[0]
            identity = user.identity if user else None
            settings = self._config.sign_in.get(identity.provider) if identity else None
            token = settings and self._tokens.read(identifier, settings.client_secret)
            if (
                not (identity and settings and token)
                or self._clock() > identity.checked + settings.trust_seconds
            ):
                self._tokens.forget(identifier)
                continue
            try:
                provider = providers(settings.name)
                token = provider.refreshed(token)
                # Save the new token at once, because the provider may have revoked the old refresh
                # token.
                self._keep(identifier, token, settings)
                if (profile := provider.profile(token)).subject == identity.subject:
                    self._apply(identifier, profile, settings)
            except ProviderError as error:
                _log.warning("%s did not confirm user %s: %s", settings.name, identifier, error)
            except ApiError as error:
                if error.status != 404:
                    raise
                self._tokens.forget(identifier)  # they were deleted while we asked
            self._tokens.recheck_in(identifier, settings.recheck_seconds)

    def _give_up_second_account(
        self, second: User, link_to: str, settings: SignIn, confirmed: bool
    ) -> None:
        """Frees an identity from an accidental second account, so that it can be linked.

        A member who has a key, and signs in before linking, gets a second account. This revokes
        that account's keys and removes its identity. Its files pass to the first account. It
        refuses unless a sign-in created that account, and asks first if it has been used.
        """
        keys, target = (
            self._accounts.list_keys(second.id),
            _present(self._accounts.user(link_to)[0]),
        )
        was_made_by_sign_in = not second.invite and all(key.own or key.session for key in keys)
        if not was_made_by_sign_in or target.identity or target.is_banned(self._clock()):
            raise _taken(settings)
        count = sum(is_usable(key, now=self._clock()) and not key.session for key in keys)
        was_used = count or any(self._ledger.usage(LONGEST_PERIOD_DAYS, second.id))
        if was_used and not confirmed:
            question = (
                f"This {settings.title} account has a second account here, {second.name}. "
                f"Linking closes that one: its {count} keys end, with any batch that they made. "
                "Its files come along."
            )
            raise UnconfirmedError(question, "Close it and link")
        ended = [replace(key, revoked=True) for key in keys]
        change_account(
            self._accounts, second.id, lambda user: (replace(_present(user), identity=None), ended)
        )
        self._accounts.note_closed(second.identity.id if second.identity else "", second)
        self._belongings.hand_files_over(second.id, target.id)
        self._record("sign_in/move", {"user": target.name, "closed": second.name}, target.name)

    def _keep(self, user: str, token: Json, settings: SignIn) -> None:
        kept: Json = {
            name: token[name] for name in ("access_token", "refresh_token") if name in token
        }
        self._tokens.keep(user, kept, settings.client_secret)

    def _apply(self, identifier: str, profile: Profile, settings: SignIn) -> User:
        """Updates an account from the profile that its provider has just sent.

        The tier changes only if the member's groups now map to a different tier than before. So a
        tier that the operator set by hand is kept until then.
        """
        tier, events = tier_for(profile, settings), list[str]()

        def change(found: User | None) -> tuple[User, list[Key]]:
            user = _present(found)
            events.clear()
            if not (old := user.identity):
                return user, []
            if old.left != (tier is None):
                events.append("sign_in/back" if old.left else "sign_in/left")
            if tier is None:
                return replace(user, identity=replace(old, left=True)), []
            if has_passed(user.keys_expire, self._clock()):
                # Their invite's time is over, so they lose its group and become an ordinary
                # signed-in member.
                user = replace(user, keys_expire=None, group=None, tier=tier)
            if tier != old.tier:
                events.append("sign_in/tier")
                user = replace(user, tier=tier)
            new = replace(
                old, provider=settings.name, tier=tier, checked=int(self._clock()), left=False
            )
            return replace(user, identity=new), []

        user = change_account(self._accounts, identifier, change)
        for event in events:
            self._record(event, {"user": user.name, "tier": tier or ""}, settings.title)
        if "sign_in/left" in events:
            self._accounts.announce(identifier)
        return user

    def _join(self, identity: Identity, profile: Profile) -> User:
        """Creates a new account for this identity, adding a number to its name if that is taken.

        It never reuses an account of the same name, since a matching name does not prove ownership.
        """
        name = identity.name
        if not profile.name_is_verified:
            name = tidy_name(unicodedata.normalize("NFKC", name).partition("@")[0]) or "member"
        name = name.replace("/", "-")  # a slash marks a front end's person
        for number in count(1):
            own = name if number == 1 else f"{name[:120]} {number}"
            user = User(own, identity.tier, identity.checked, identity=identity)
            with suppress(NameTakenError):
                if not declared_keys(self._config, own):
                    self._accounts.write(user, [], version="")
                    break
        return user

    def _link(self, identifier: str, identity: Identity) -> User:
        def change(found: User | None) -> tuple[User, list[Key]]:
            user = _present(found)
            refuse_if_banned(user, self._clock())
            if user.identity:
                raise ApiError(409, "already_linked", "Your account is linked to another sign-in.")
            # Take the tier from the provider only if nobody chose the member's tier on purpose. It
            # counts as chosen if the operator set it, or if the member has a group or an end date,
            # as from a class's invite.
            invite = self._accounts.invite(user.invite) if user.invite else None
            is_first_tier = user.tier == (invite.tier if invite else self._config.default_tier)
            keeps_tier = user.tier_is_set or not is_first_tier or user.group or user.keys_expire
            return replace(
                user,
                identity=identity,
                parted_identity=None,
                tier=user.tier if keeps_tier else identity.tier,
            ), []

        return change_account(self._accounts, identifier, change)

    def _open_session(self, identifier: str) -> str:
        secret, key = new_key(identifier, now=self._clock())
        key = replace(
            key, expires=key.created + SESSION_SECONDS, lineage=f"page-{identifier}", session=True
        )
        while True:
            user, version = self._accounts.user(identifier)
            sessions = [one for one in self._accounts.list_keys(identifier) if one.session]
            sessions.sort(key=lambda one: -one.created)
            kept = [one for one in sessions if is_usable(one, now=self._clock())][
                : MAX_SESSIONS - 1
            ]
            with suppress(ConflictError):
                ended = [one for one in sessions if one not in kept]
                made_by = user.identity.linked_by if user and user.identity else None
                self._accounts.write(
                    _present(user), [replace(key, made_by=made_by)], version, remove=ended
                )
                return secret


def _present(user: User | None) -> User:
    if user is None:
        raise missing("such user")
    return user


def _taken(settings: SignIn) -> ApiError:
    return ApiError(
        409, "already_linked", f"This {settings.title} account belongs to another member."
    )
