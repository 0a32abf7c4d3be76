"""Whisper on real vLLM, with speech from espeak-ng."""

import os
import subprocess
import wave

import openai
import pytest

from tests.support.client import error_of
from tests.support.real_engines import SPEECH_MODEL, START_SECONDS, serve_model

pytestmark = pytest.mark.timeout(START_SECONDS + 300)

CONVERT = """
import sys, av
with av.open(sys.argv[1]) as source, av.open(sys.argv[2], "w") as target:
    stream = target.add_stream(sys.argv[3], rate=int((sys.argv[4:] or [48000])[0]), layout="mono")
    for frame in [*source.decode(audio=0), None]:
        target.mux(stream.encode(frame))
"""


@pytest.fixture(scope="module")
def server(module_stack):
    return serve_model(module_stack, SPEECH_MODEL, "--max-num-seqs", 8)


@pytest.fixture
def say(need, tmp_path):
    def record(text):
        subprocess.run(
            [need("espeak-ng"), "-s", "140", "-w", tmp_path / "said.wav", text], check=True
        )
        return tmp_path / "said.wav"

    return record


def audio_of(client):
    return openai.OpenAI(
        base_url=f"{client.url}/v1", api_key=client.key, _strict_response_validation=True
    ).audio


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("mp3", "libmp3lame"),
        ("webm", "libopus"),
        ("ogg", "libopus"),
        ("m4a", "aac"),
    ],
)
def test_each_container(server, member, say, kind, codec):
    source, client = say("Hello world, this is a test."), member(server)
    target = source.with_name(f"converted.{kind}")
    subprocess.run(
        [os.environ["LLM_SERVER_VLLM_PYTHON"], "-c", CONVERT, source, target, codec], check=True
    )
    reply = audio_of(client).transcriptions.create(
        file=("blob", target.read_bytes()), model="whisper-1", language="en"
    )
    assert "world" in reply.text.lower() and 2 <= reply.usage.seconds <= 4
    assert client.usage()["recent"][0]["audio_seconds"] == reply.usage.seconds


def test_formats_a_stream_a_translation_and_a_recording_of_several_clips(server, member, say):
    audio, asked = (
        audio_of(member(server)),
        {"model": "whisper-1", "file": say("Hello world, this is a test.")},
    )
    assert "-->" in audio.transcriptions.create(response_format="srt", **asked)
    assert "test" in list(audio.transcriptions.create(stream=True, **asked))[-1].text.lower()
    assert "world" in audio.translations.create(**asked).text.lower()
    verbose = audio.transcriptions.create(response_format="verbose_json", **asked)
    assert 1 < verbose.segments[-1].end <= verbose.duration + 1
    long = say("Hello world, this is a test. " + "The weather is good today. " * 14 + "Thank you.")
    reply = audio.transcriptions.create(model="whisper-1", file=long, language="en")
    assert reply.usage.seconds > 30 and "world" in reply.text.lower()


def test_subtitles_have_all_that_a_plain_transcript_has(server, member, say):
    things = ["garden", "kitchen", "river", "morning", "table", "window", "letter", "market"]
    file = say(
        " ".join(f"I would like to tell you a long story about the {one}" for one in things * 2)
    )
    audio, asked = (
        audio_of(member(server)),
        {"model": "whisper-1", "file": file, "language": "english"},
    )
    plain = audio.transcriptions.create(**asked, prompt=", ".join(f"Xylo{n}" for n in range(100)))
    assert plain.text
    plain = audio.transcriptions.create(**asked)
    timed = audio.transcriptions.create(**asked, response_format="verbose_json")
    assert sum(len(one.text.split()) for one in timed.segments) >= len(plain.text.split()) > 80


def test_a_recording_of_an_hour(server, member, say, tmp_path):
    def frames(text):
        with wave.open(str(say(text))) as said:
            return said.readframes(said.getnframes()).ljust(2 * 22050 * 10, b"\0")

    with wave.open(str(source := tmp_path / "hour.wav"), "wb") as hour:
        hour.setparams((1, 2, 22050, 0, "NONE", ""))
        hour.writeframes(frames("Hello world.") * 354 + frames("Hello world, this is a test.") * 6)
    target = tmp_path / "hour.mp3"
    command = [os.environ["LLM_SERVER_VLLM_PYTHON"], "-c", CONVERT, source, target, "libmp3lame"]
    subprocess.run([*command, "16000"], check=True)
    audio = audio_of(member(server))
    reply = audio.transcriptions.create(model="whisper-1", file=target, language="en", timeout=900)
    assert abs(reply.usage.seconds - 3600) <= 1
    text = reply.text.lower()
    assert text.count("world") > 100 and "test" in text[-1000:], (text[:300], text[-1500:])


def test_audio_that_only_the_engine_finds_broken(server, member):
    client = member(server)
    reply = client.request(
        "POST", "/v1/audio/transcriptions", files={"file": b"OggS" + bytes(9000)}
    )
    assert "cannot be decoded" in error_of(reply, 400)["message"]
    assert not client.usage()["today"].get("audio_seconds")
    assert "FAIL" not in server.cli("doctor").stdout
