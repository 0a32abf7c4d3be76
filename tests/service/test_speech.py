"""Transcriptions and translations: shapes, limits and books. tests/real has real speech."""

import io
import wave

import openai
import pytest

from tests.support.client import error_of
from tests.support.processes import wait_for

TIERS = {"default": {}, "brief": {"audio_seconds_per_day": 5}}


def recording(seconds, rate=16000):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(bytes(2 * rate * seconds))
    return file.getvalue()


def transcribe(client, audio, route="transcriptions", **fields):
    return client.request(
        "POST", f"/v1/audio/{route}", files={"file": ("a.mp3", audio)}, data=fields
    )


@pytest.fixture(scope="module")
def whisper(module_stack):
    return module_stack.engine("--model", "whisper", "--speech")


@pytest.fixture(scope="module")
def server(module_stack, whisper):
    engines = {"main": {"url": module_stack.engine().url}, "ears": {"url": whisper.url}}
    server = module_stack.server(engines=engines, tiers=TIERS)
    server.wait_for_engines("up", "up")
    return server


def test_each_of_openais_formats(server, whisper):
    audio = openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=server.key(), _strict_response_validation=True
    ).audio

    def ask(**fields):
        return audio.transcriptions.create(file=recording(3), model="whisper-1", **fields)

    plain = ask(language="en-US", prompt="Counting.")
    assert (plain.text, plain.usage.seconds) == ("One. Two.", 3)
    assert whisper.last == {
        "model": "whisper",
        "language": "en",
        "prompt": "Counting.",
        "response_format": "json",
    }
    assert ask(response_format="text") == "One. Two.\n"
    assert ask(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:01,500\nOne.\n\n2\n")
    assert ask(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nOne.\n")
    verbose = ask(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert (verbose.duration, verbose.segments[1].end, verbose.segments[1].no_speech_prob) == (
        3,
        3,
        0,
    )
    assert [one.type for one in ask(stream=True)] == [
        "transcript.text.delta",
        "transcript.text.done",
    ]
    assert audio.translations.create(file=recording(3), model="whisper-1").text == "One. Two."


def test_it_is_metered_in_seconds(server, member):
    client = member(server, "ann", tier="brief")
    assert transcribe(client, recording(3)).ok
    assert "2 of your 5 s" in error_of(transcribe(client, recording(3)), 429)["message"]
    assert client.chat().ok
    assert 3 in [one.get("audio_seconds") for one in client.usage()["recent"]]
    assert [row["audio_seconds"] for row in server.admin("usage", user="ann", by=["user"])] == [3]


def test_bad_audio_never_reaches_the_engine(server, whisper, member):
    client, before = member(server), len(whisper.bodies)
    assert "cannot be decoded" in error_of(transcribe(client, b"<html>" * 99), 400)["message"]
    assert error_of(transcribe(client, recording(830)), 413)["code"] == "request_too_large"
    mp3_frame = b"\xff\xe3\x18\xc0" + bytes(68)  # 72 ms at 8 kbit/s
    assert "too long" in error_of(transcribe(client, mp3_frame * 60_000), 400)["message"]
    assert error_of(client.post("/v1/audio/transcriptions", {"file": "a"}), 400)
    assert error_of(transcribe(client, recording(1), model="tiny"), 400)["param"] == "model"
    assert error_of(client.chat(model="whisper"), 400)["param"] == "model"
    assert len(whisper.bodies) == before


def test_a_header_that_lies_does_not_make_a_recording_cheap(server, member):
    reply = transcribe(member(server, tier="brief"), recording(1) + bytes(4_000_000))
    assert reply.status_code in (400, 429) and "11" in reply.text


def test_a_budget_counts_minutes_of_speech(stack, member, whisper):
    models = {"whisper": {"price": {"minute": 6}, "budget_per_month": 1.4}}
    server = stack.server(engines={"ears": {"url": whisper.url}}, models=models)
    client = member(server)
    assert [transcribe(client, recording(3)).status_code for _ in range(3)] == [200, 200, 429]
    assert client.usage()["recent"][1]["money"] == 0.3
    other = member(server)  # for subtitles, the provider gets the recording twice
    assert transcribe(other, recording(3), response_format="srt").ok
    assert other.usage()["recent"][0]["money"] == 0.6
    server.write(models={"whisper": {"price": {"input": 1, "output": 1}}})
    wait_for(lambda: "for a `minute`" in transcribe(client, recording(3)).text)
