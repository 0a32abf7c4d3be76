"""Random lives of accounts on real Redis and disk, beside a plain model of who owns what.

After each step: nobody reads what another owns, an ended key stays ended, a ban holds, an admin
remains, and usage is neither lost nor doubled.
"""

import random
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from llm_server.accounts.identities import Identities
from llm_server.accounts.providers import Profile
from llm_server.protocol.errors import ApiError
from llm_server.store.accounts import hash_secret
from llm_server.store.responses import KeptResponses, ResponseKey

# Few names, some of which differ only in case or encoding, so that namesakes are common.
NAMES = ["sam", "Sam", "José", "Jose\u0301", "webui", "chat", "webui/ann"]
PEOPLE = ["ann", "Ann", "Müller", "Möller"]
CONFIG = {
    "groups": {"lab": {}},
    "responses": {"keep_seconds": 600},
    "sign_in": {"uni": {"kind": "github", "org": "a", "client_id": "a", "client_secret": "b"}},
}


@dataclass
class Backed:
    """The part of the model that a backup holds. An account is known by its first id."""

    accounts: set = field(default_factory=set)
    joined: dict = field(default_factory=dict)  # a person -> a member
    subjects: dict = field(default_factory=dict)  # at the provider -> an account
    charges: list = field(default_factory=list)  # payer, group, tokens
    banned: set = field(default_factory=set)
    ended: set = field(default_factory=set)  # secrets


class Lives:
    def __init__(self, office, seed):
        office.configure(**CONFIG)
        self.office, self.random, self.model = office, random.Random(seed), Backed()
        self.keys, self.front_end_keys = {}, set()  # a secret -> its account
        self.sessions = set()
        self.people = {}  # (front end, name) -> an account
        self.files, self.responses = {}, []  # a name -> its owner; and (owner, key)
        self.seen, self.backups, self.done = set(), [], Counter()
        self.note_key(office.do("keys/create", user="root", admin=True)["key"], is_new=True)

    def do(self, operation, **arguments):
        return self.office.do(operation, as_role="admin", **arguments)

    def pick(self, choices):
        if not (choices := list(choices)):
            raise ApiError(404, None, "there is nothing to do this to")
        return self.random.choice(choices)

    def some_user(self, fits=lambda user: True):
        users = sorted(self.office.parts.accounts.users(), key=lambda user: user.name)
        return self.pick(filter(fits, users))

    def meant(self, user):
        return self.model.joined.get(user.id, user.id)

    def note_key(self, secret, is_new):
        account = self.office.parts.keys.find(secret).user
        assert not (is_new and account in self.seen), "a new account has the id of an old one"
        self.keys[secret] = account
        self.seen.add(account)
        self.model.accounts.add(account)

    def ways_in(self):
        for secret in self.keys:
            for person in PEOPLE if secret in self.front_end_keys else [None]:
                yield secret, person

    def owner(self, secret, person, caller):
        if not person:
            return self.keys[secret]
        if (index := (self.keys[secret], person)) not in self.people:
            assert caller.who.owner not in self.seen, "a new person has the id of an old account"
            self.seen.add(self.people.setdefault(index, caller.who.owner))
        return self.model.joined.get(self.people[index], self.people[index])

    def somebody(self):
        secret, person = self.pick(self.ways_in())
        caller = self.pick(filter(None, [self.office.caller(secret, person)]))
        return caller, self.owner(secret, person, caller)

    def end_keys_of(self, account):
        self.model.ended |= {secret for secret in self.stored if self.keys[secret] == account}

    def hand_over(self, owner, heir):
        self.files = {name: heir if one == owner else one for name, one in self.files.items()}

    def step_create(self):
        name = self.pick(NAMES)
        kind = self.pick([{}, {}, {"admin": True}, {"front_end": True}])
        is_new = not self.office.parts.accounts.named(name.replace("e\u0301", "é"))
        secret = self.do("keys/create", user=name, **kind)["key"]
        self.note_key(secret, is_new)
        if "front_end" in kind:
            self.front_end_keys.add(secret)

    def step_import(self):
        rows = "\n".join(self.random.sample(NAMES, self.pick([1, 2])))
        for row in self.do("keys/import", csv=f"user\n{rows}"):
            self.note_key(row["key"], is_new=True)

    def step_import_an_ended_key(self):
        secret = self.pick(one for one in self.keys if one in self.model.ended - self.sessions)
        self.do("keys/import", csv=f"user,key\n{self.pick(NAMES)},{secret}", merge=True)

    def step_rename(self):
        self.do("users/rename", user=self.some_user().name, name=self.pick(NAMES))

    def step_group(self):
        self.do("users/group", user=self.some_user().name, group="lab")

    def step_join(self):
        person = self.some_user(lambda user: user.front_end and not user.joined_to)
        member = self.some_user(lambda user: not user.front_end)
        self.do("users/join", person=person.name, user=member.name)
        self.model.joined[person.id] = member.id
        self.hand_over(person.id, member.id)
        if person.id in self.model.banned:
            self.model.banned.add(member.id)

    def step_unlink(self):
        user = self.some_user(lambda user: user.joined_to or user.identity)
        self.do("users/unlink", user=user.name)
        if self.model.joined.pop(user.id, None) in self.model.banned:
            self.model.banned.add(user.id)
        subjects = self.model.subjects.items()
        self.model.subjects = {subject: one for subject, one in subjects if one != user.id}

    def step_sign_in(self):
        subject, office = self.pick("abc"), self.office
        link_to = self.pick([None, self.some_user(lambda user: not user.front_end).id])
        provider = SimpleNamespace(settings=office.config.sign_in["uni"], realm="uni")
        profile = Profile(subject, self.pick(NAMES), [])
        identities = Identities(office.store, office.config, office.admin.record)
        secret = identities.sign_in(provider, profile, {}, link_to, confirmed=True)
        before = self.model.subjects.get(subject)
        self.sessions.add(secret)
        self.note_key(secret, is_new=False)
        if expected := link_to or before:
            assert self.keys[secret] == expected
        if before and link_to not in (None, before):
            self.end_keys_of(before)
            self.hand_over(before, link_to)
            office.parts.handovers.catch_up()
        self.model.subjects[subject] = self.keys[secret]

    def step_ban(self):
        self.do("users/ban", user=(user := self.some_user()).name)
        self.model.banned.add(self.meant(user))

    def step_unban(self):
        user = self.some_user(lambda user: user.banned)
        self.do("users/unban", user=user.name)
        self.model.banned -= {user.id, self.meant(user)}

    def step_revoke(self):
        self.do("keys/revoke", key=(secret := self.pick(self.keys)))
        self.model.ended.add(secret)

    def step_rotate(self):
        old = self.pick(self.keys)
        new = self.do("keys/rotate", key=old, leaked=False)["key"]
        self.note_key(new, is_new=False)
        assert self.keys[new] == self.keys[old]
        self.model.ended.add(old)
        if old in self.front_end_keys:
            self.front_end_keys.add(new)

    def step_delete(self):
        user, model = self.some_user(), self.model
        present = {one.id for one in self.office.parts.accounts.users()}
        self.do("users/delete", user=user.name)
        account = self.meant(user)
        gone = {account, *(one for one, member in model.joined.items() if member == account)}
        gone |= {one for (front_end, _), one in self.people.items() if front_end == account}
        gone &= present  # the files of whom a restore has removed stay until they expire
        self.end_keys_of(account)
        self.files = {name: one for name, one in self.files.items() if one not in gone}
        assert not any((self.office.folder / "batches" / one).exists() for one in gone)
        kept = KeptResponses(self.office.store)
        assert not any(kept.read(key, "input") for one, key in self.responses if one in gone)
        model.accounts -= gone
        model.banned -= gone
        model.joined = {one: member for one, member in model.joined.items() if one not in gone}
        model.subjects = {subject: one for subject, one in model.subjects.items() if one != account}
        model.charges = [
            (None if payer == account else payer, group, tokens)
            for payer, group, tokens in model.charges
            if payer != account or group
        ]

    def step_store_something(self):
        caller, owner = self.somebody()
        self.office.upload(caller, name := f"file {self.random.random()}")
        self.files[name] = owner
        key = ResponseKey.new(caller.who.owner, name[-8:])
        settings = self.office.config.responses
        KeptResponses(self.office.store).keep(key, b"", key.seal("input", b"{}"), settings)
        self.responses.append((owner, key))

    def step_spend(self):
        (caller, _), tokens = self.somebody(), self.random.randrange(1, 10**6)
        self.office.spend(caller, tokens)
        payer = self.office.parts.accounts.user(caller.who.payer)[0]
        self.model.charges.append((payer.id, caller.account.group or payer.group or "", tokens))

    def step_backup(self):
        self.backups.append((self.office.backup(), deepcopy(self.model)))

    def step_restore(self):
        (path, saved), exactly = self.pick(self.backups), self.random.random() < 0.3
        stored = set(self.office.parts.accounts.user_ids())
        self.office.restore(path, exactly)
        now, self.model = self.model, deepcopy(saved)
        if exactly:
            return
        self.model.ended |= now.ended
        self.model.banned |= now.banned & self.model.accounts
        self.model.joined = {
            person: member
            for person, member in self.model.joined.items()
            if person not in stored or now.joined.get(person) == member
        }
        subjects = self.model.subjects.items()
        self.model.subjects = {
            subject: one
            for subject, one in subjects
            if one not in now.accounts or now.subjects.get(subject) == one
        }
        # Where no admin of the backup is left, the present ones stay as they are.
        self.model.banned -= {key.user for key in self.working_admins()} - now.banned

    def working_admins(self):
        users = {user.id: user for user in self.office.parts.accounts.users()}
        return [key for key in self.office.parts.keys.of_admins() if not users[key.user].banned]

    def step(self):
        steps = [name for name in vars(Lives) if name.startswith("step_")]
        name = self.pick(steps + ["step_create", "step_spend", "step_store_something"] * 2)
        hashes = {key.hash for key in self.office.parts.accounts.list_keys()}
        self.stored = [secret for secret in self.keys if hash_secret(secret) in hashes]
        with suppress(ApiError):  # a refusal must change nothing
            getattr(self, name)()
            self.done[name] += 1
        return name

    def check(self):
        office, model = self.office, self.model
        for secret, person in self.ways_in():
            if caller := office.caller(secret, person):
                owner = self.owner(secret, person, caller)
                assert secret not in model.ended
                assert not {owner, self.keys[secret]} & model.banned
                assert caller.who.owner == owner
                assert office.files(caller) == {
                    name for name, one in self.files.items() if one == owner
                }
        assert self.working_admins()
        booked, expected = Counter(), Counter()
        for row in office.parts.ledger.usage_between(0, office.store.today()):
            payer = None if row.user == "deleted" else row.user
            booked[payer, row.group or ""] += row.counts["prompt_tokens"]
        for payer, group, tokens in model.charges:
            expected[payer, group] += tokens
        assert booked == expected


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(one, marks=pytest.mark.slow) for one in range(3, 20))]
)
def test_accounts_keep_their_properties(office, seed):
    lives, steps = Lives(office, seed), []
    for _ in range(150):
        steps.append(lives.step())
        try:
            lives.check()
        except AssertionError as error:
            error.add_note(f"after {steps[-8:]}")
            raise
    assert len(lives.done) >= 11, "too few kinds of steps were carried out"
