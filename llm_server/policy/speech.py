"""Steps for a recording that is to be transcribed. We read its header, but decode no audio."""

import io
import math
import re
from contextlib import suppress

from tinytag import TinyTag

from llm_server.config.settings import MIB, Price
from llm_server.policy.costs import AUDIO_TOKENS_PER_SECOND
from llm_server.policy.languages import language_code
from llm_server.policy.prompt_size import likely_tokens
from llm_server.policy.steps.draft import Draft
from llm_server.policy.validation import pick
from llm_server.protocol.errors import ApiError, engine_unavailable, invalid
from llm_server.protocol.words import size_text

MAX_AUDIO_BYTES = 25 * MIB
MAX_AUDIO_SECONDS = 3900  # an hour's meeting, and a little more
CLIP_SECONDS = 30  # Whisper works on pieces of this length, each a sequence of its own
WHISPERS_CONTEXT = 448
_CANNOT_TRANSLATE = re.compile(r"(?i)whisper.*turbo")
_BYTES_PER_SECOND = 16_000  # what browsers record at, where the header tells no length
_MOST_BYTES_PER_SECOND: dict[str | None, int] = {"wav": 400_000, "flac": 400_000}
_CONTAINERS = re.compile(
    rb"(?s)(?P<wav>RIFF....WAVE)|(?P<mp3>ID3|\xff[\xe0-\xff])|(?P<ogg>OggS)|(?P<flac>fLaC)"
    rb"|(?P<m4a>....ftyp)|(?P<webm>\x1a\x45\xdf\xa3)"
)


def read_recording(draft: Draft) -> None:
    body, job, changes = draft.body, draft.job, draft.changes
    job.audio, job.audio_seconds = body["file"], _seconds_of(body["file"])
    wanted = draft.reply.echo["response_format"] = body.get("response_format", "json")
    job.stream = body.get("stream", False)
    if job.stream and wanted not in ("json", "text"):
        raise invalid("stream", f"{wanted} cannot be streamed")
    if "word" in body.get("timestamp_granularities", ()):
        changes.change("timestamp_granularities", "without `word`: only segments have times")
    if job.operation == "translate" and _CANNOT_TRANSLATE.search(draft.model.id):
        raise invalid("model", "this model was not trained to translate; it can only transcribe")
    draft.fields = pick(body, "temperature")
    draft.fields |= pick(
        {"language": _language(draft), "prompt": _prompt(draft)}, "language", "prompt"
    )
    # Ask for `verbose_json` if the reply needs segments. A translation needs it too, since no other
    # format gives the recording's length, which we bill.
    is_plain = wanted in ("json", "text") and job.operation == "transcribe"
    draft.fields["response_format"] = "json" if is_plain else "verbose_json"
    draft.reply.echo["task"] = str(job.operation)
    draft.sizes.likely = [min(job.audio_seconds, CLIP_SECONDS) * AUDIO_TOKENS_PER_SECOND]
    draft.width = min(math.ceil(job.audio_seconds / CLIP_SECONDS), max(draft.model.widest // 2, 1))


def price_of(draft: Draft) -> Price | None:
    if not (price := draft.model.settings.price):
        return None
    if price.input or price.output:
        # Its budget would count nothing, since speech is not metered in tokens.
        raise engine_unavailable("The operator must give this model a `price` for a `minute`.")
    is_sent_twice = draft.fields["response_format"] == "verbose_json"  # see engines/transcripts.py
    return Price(minute=2 * price.minute) if is_sent_twice else price


def _language(draft: Draft) -> str | None:
    given = (
        [draft.body["language"]] if "language" in draft.body else draft.body.get("languages", [])
    )
    codes = {language_code(one) for one in given if one.strip().lower() not in ("", "auto")}
    if len(codes) > 1:
        draft.changes.change("languages", "dropped: the model takes one, or finds it by itself")
    return codes.pop() if len(codes) == 1 else None


def _prompt(draft: Draft) -> str | None:
    """Whisper reads a prompt as what was said before, so keywords go there too."""
    keywords = ", ".join(draft.body.get("keywords", ()))
    prompt = " ".join(filter(None, [draft.body.get("prompt"), keywords]))
    if keywords:
        draft.changes.note("keywords", "added to the prompt")
    # Like OpenAI, we keep the end of one that would leave the model no room to answer.
    most = (draft.model.context or WHISPERS_CONTEXT) // 2
    whole = prompt
    while _most_tokens(prompt) > most:
        prompt = prompt[max(len(prompt) // 16, 1) :]
    if prompt != whole:
        prompt = prompt.partition(" ")[2] or prompt
        draft.changes.change("prompt", f"cut to its last {len(prompt)} characters")
    return prompt or None


def _most_tokens(text: str) -> int:
    """A dictionary's rare words take about twice the tokens of prose."""
    return max(likely_tokens(text.encode()), len(text.encode()) // 2)


def _seconds_of(audio: bytes) -> int:
    """Estimates the recording's length in seconds, and refuses audio that we cannot take.

    The format is recognised from the bytes, never from the file's name or declared type.
    """
    if len(audio) > MAX_AUDIO_BYTES:
        raise ApiError(
            413, "request_too_large", f"A recording may have {size_text(MAX_AUDIO_BYTES)}."
        )
    if not (container := _CONTAINERS.match(audio)):
        raise invalid("file", "this audio cannot be decoded; send WAV, MP3, WebM, Ogg, M4A or FLAC")
    seconds = 0.0
    with suppress(Exception):  # a damaged header raises all sorts; the engine has the last word
        name = f"audio.{container.lastgroup}"
        seconds = TinyTag.get(name, file_obj=io.BytesIO(audio), tags=False).duration or 0
    # A WAV that was written as a stream claims the largest size there is.
    if not 0 < seconds < len(audio) / (8000 if container["wav"] else 100) + 1:
        seconds = len(audio) / (2 * _BYTES_PER_SECOND if container["wav"] else _BYTES_PER_SECOND)
    # A header can lie, and a client that leaves early pays by this estimate.
    seconds = max(seconds, len(audio) / _MOST_BYTES_PER_SECOND.get(container.lastgroup, 64_000))
    if seconds > MAX_AUDIO_SECONDS:
        raise invalid(
            "file", f"it is too long: {seconds:,.0f} s, where {MAX_AUDIO_SECONDS:,} s is the most"
        )
    return max(math.ceil(seconds), 1)
