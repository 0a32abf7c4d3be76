"""Batches as Azure's and LiteLLM's users make them, and the forms of dictation apps."""

import base64
import json

import pytest

from tests.support import batches
from tests.support.client import CHAT, error_of
from tests.support.spec import DATA

CASES = {case["id"]: case for case in json.loads((DATA / "upload-cases.json").read_text())}
WAV = b"RIFF\0\0\0\0WAVE" + bytes(96_000)


@pytest.fixture(scope="module")
def ears(module_stack):
    return module_stack.engine("--model", "whisper", "--speech", "--context", 448)


@pytest.fixture(scope="module")
def server(module_stack, ears):
    turbo = module_stack.engine("--model", "whisper-large-v3-turbo", "--speech")
    engines = {"main": module_stack.engine(), "ears": ears, "turbo": turbo}
    server = module_stack.server(
        engines={name: {"url": one.url} for name, one in engines.items()}, batches={}
    )
    server.wait_for_engines("up", "up", "up")
    return server


def upload(client, name, headers=None):
    case = CASES[name]
    content = base64.b64decode(case.get("file_base64", "")) or case.get("file", "").encode() or WAV
    files = {"file": (case["filename"], content.replace(b'"MODEL"', b'"tiny"'))}
    return client.request("POST", case["path"], headers, files=files, data=case["form"])


def run(client, name):
    fields = json.loads(json.dumps(CASES[name]["batch"]).replace("MODEL", "tiny"))
    made = client.post("/v1/batches", fields | {"input_file_id": upload(client, name).json()["id"]})
    return batches.ended(client, made.json()["id"])


@pytest.mark.parametrize(
    ("name", "hours"),
    [
        ("batch-endpoint-without-v1", 24),
        ("batch-create-extra-field", 24),
        ("batch-longer-window", 48),
    ],
)
def test_a_batch_that_must_run(server, member, name, hours):
    shown = run(member(server), name)
    assert shown["request_counts"] == {"total": 1, "completed": 1, "failed": 0}
    assert (shown["expires_at"] - shown["created_at"], shown["endpoint"]) == (hours * 3600, CHAT)


def test_unknown_fields_and_a_window_that_is_too_long_are_named(server, member):
    client = member(server)
    fields = {
        "input_file_id": batches.upload(client, batches.lines(1)).json()["id"],
        "endpoint": CHAT,
    }
    made = client.post(
        "/v1/batches", fields | {"completion_window": "30d", "custom_llm_provider": "a"}
    )
    assert made.headers["X-Changed-Fields"] == "custom_llm_provider, completion_window"
    assert made.json()["completion_window"] == "168h"


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [("batch-not-utf8", 2, "as UTF-8"), ("batch-compressed", None, "compressed")],
)
def test_a_file_that_cannot_be_read(server, member, name, line, words):
    (error,) = run(member(server), name)["errors"]["data"]
    assert error["line"] == line and words in error["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_as_people_save_it(server, member, encoding, line_end):
    client, row = member(server), batches.line("Zoë").replace("\\u00eb", "ë")
    text = line_end.join([row, "", batches.line("b")]).encode(encoding)
    output, _ = batches.results(client, batches.ended(client, batches.start(client, text)))
    assert {one["custom_id"] for one in output} == {"Zoë", "b"}


@pytest.mark.parametrize(
    ("name", "field", "ending", "changed"),
    [
        ("speech-granularity-without-brackets", "response_format", "json", "model"),
        ("speech-openais-current-name", "model", "whisper", "model"),
        ("speech-many-keywords", "prompt", "term38, term39", "keywords"),
        ("speech-long-prompt", "prompt", "Xylo98, Xylo99", "prompt"),
        ("speech-languages-list", "language", "de", "model"),
        ("speech-language-not-a-code", "language", "en", "model"),
    ],
)
def test_a_dictation_apps_form(server, ears, member, name, field, ending, changed):
    reply = upload(member(server), name)
    assert reply.ok and changed in reply.headers["X-Changed-Fields"]
    assert ears.last[field].endswith(ending) and len(ears.last.get("prompt", "")) <= 448


def test_two_people_who_are_named_only_in_a_token(server, member):
    client, case = member(server, front_end=True), CASES["front-end-person-in-a-jwt"]
    path = f"/v1/files/{upload(client, case['id'], case['headers']).json()['id']}/content"
    statuses = [
        client.get(path, headers=case[one]).status_code for one in ("headers", "other_headers")
    ]
    assert statuses == [200, 404]


@pytest.mark.parametrize(
    ("route", "form"), [("transcriptions", {"response_format": "srt"}), ("translations", {})]
)
def test_speech_that_the_engine_leaves_out_of_its_segments_is_put_back(
    server, ears, member, route, form
):
    ears.set(drops_speech=True)
    reply = member(server).request("POST", f"/v1/audio/{route}", files={"file": WAV}, data=form)
    ears.set(drops_speech=False)
    assert "One." in reply.text and "Two." in reply.text
    assert not form or "00:00:01,500 --> 00:00:03,000\nTwo." in reply.text


def test_a_model_that_cannot_translate_is_not_asked_to(server, member):
    form = {"files": {"file": WAV}, "data": {"model": "whisper-large-v3-turbo"}}
    reply = member(server).request("POST", "/v1/audio/translations", **form)
    assert "not trained to translate" in error_of(reply, 400)["message"]
