"""Deletes an account, and all that it owns."""

from llm_server.accounts.users import Users, declared_keys, scope_of_person
from llm_server.config.settings import Config
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts
from llm_server.store.belongings import Belongings


def delete_account(accounts: Accounts, belongings: Belongings, config: Config, user: str) -> Json:
    """The people behind it go with it, if it is a front end, and so do those joined to it."""
    users = Users(accounts, config)
    found = users.existing(user)
    if users.existing(user, as_joined=False).id != found.id:
        choice = f"Delete {found.name} to delete both, or run `users unlink` first"
        raise invalid("user", f"this person is joined to the member {found.name}. {choice}")
    if declared_keys(config, found.name):
        raise invalid("user", "the config file declares a key of this user; remove it there first")
    on_models = belongings.scopes_on_models()
    # The account itself goes first, so that its key can name no new person meanwhile.
    belongings.delete(found, scope_of_person(found), on_models[found.id])
    people = [one for one in accounts.users() if found.id in (one.front_end, one.joined_to)]
    for person in people:
        belongings.delete(person, scope_of_person(person), on_models[person.id])
    for front_end in filter(None, (found.front_end, *found.front_ends)):
        belongings.rebook_person(front_end, found.id)
    accounts.announce(found.id)
    result: Json = {"user": found.name, "status": "deleted"}
    return result | {"people": len(people)} if people else result
