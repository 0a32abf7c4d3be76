"""What the tests of the queue's rules share."""

from llm_server.policy.prompt_size import prefix_hashes

CACHE = 100_000


def make_heavy(queue, *users, weight=1):
    """Gives each more GPU time than a light user may have."""
    for user in users:
        queue.end(queue.add(user, output=0, exact_size=True, weight=weight)[0], prompt=70_000)


def engine(queue):
    return queue.pool["engines"]["one"]


def talk(name, tokens):
    """A prompt that starts as each shorter one of that name does."""
    return {"prompt": tokens, "prefix_hashes": prefix_hashes(b"x" * 4 * tokens, name.encode())}


def chats(queue, user="person"):
    (ticket,) = queue.add(user, prompt=300)
    assert queue.grants[ticket].priority == 0
    queue.end(ticket)


def read_all(queue):
    while reading := [one for one in queue.running if "reader_kind" in queue.record(one)]:
        queue.first_token(reading[0])


def turn(queue, user, name, tokens, cached=0):
    (ticket,) = queue.add(user, **talk(name, tokens))
    queue.first_token(ticket)
    queue.end(ticket, cached=cached)
    return queue.grants[ticket]
