"""A member's view of files and batches."""

import json

from tests.support.client import CHAT, chat_body
from tests.support.processes import wait_for

FINAL = ("completed", "failed", "expired", "cancelled")


def line(custom_id, body=None, url=CHAT):
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body or chat_body()}
    )


def lines(count, body=None):
    return "".join(f"{line(f'row-{at}', body)}\n" for at in range(count))


def upload(client, text, **options):
    form = {"purpose": "batch"}
    return client.request(
        "POST", "/v1/files", files={"file": ("in.jsonl", text)}, data=form, **options
    )


def start(client, text, endpoint=CHAT):
    file = upload(client, text)
    assert file.ok, file.text
    fields = {"input_file_id": file.json()["id"], "endpoint": endpoint, "completion_window": "24h"}
    made = client.post("/v1/batches", fields)
    assert made.ok, made.text
    return made.json()["id"]


def state(client, batch):
    return client.get(f"/v1/batches/{batch}").json()


def done(client, batch):
    return state(client, batch).get("request_counts", {}).get("completed", 0)


def ended(client, batch, seconds=30):
    wait_for(
        lambda: state(client, batch).get("status") in FINAL, seconds, lambda: state(client, batch)
    )
    return state(client, batch)


def results(client, shown):
    """The lines of its output file, and of its error file. Some clients split as Python does."""
    files = shown["output_file_id"], shown["error_file_id"]
    texts = (
        client.get(f"/v1/files/{one}/content").content.decode() if one else "" for one in files
    )
    output, errors = (list(map(json.loads, text.splitlines())) for text in texts)
    counts = shown["request_counts"]
    assert (len(output), len(errors)) == (counts["completed"], counts["failed"])
    assert (
        len({one["custom_id"] for one in output + errors})
        == counts["total"]
        == len(output + errors)
    )
    return output, errors


def charged(server, user):
    """Prompt and completion tokens in the books."""
    rows = list(server.admin("usage", user=user, by=["user"]))
    return tuple(sum(row[name] for row in rows) for name in ("prompt_tokens", "completion_tokens"))


def used(output):
    usages = [one["response"]["body"]["usage"] for one in output]
    return tuple(
        sum(one[name] for one in usages) for name in ("prompt_tokens", "completion_tokens")
    )
