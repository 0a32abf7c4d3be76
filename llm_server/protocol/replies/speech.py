"""Transcriptions and translations, in OpenAI's formats. vLLM has only two of them."""

from llm_server.protocol.events import Delta, Json
from llm_server.protocol.replies.base import Reply
from llm_server.protocol.sse import data_event

_SEGMENT: Json = {
    "seek": 0,
    "start": 0.0,
    "end": 0.0,
    "text": "",
    "tokens": [],
    **dict.fromkeys(("temperature", "avg_logprob", "compression_ratio", "no_speech_prob"), 0.0),
}


class SpeechReply(Reply):
    """A reply of /v1/audio/transcriptions or /v1/audio/translations."""

    _said = ""

    def whole(self, choices: list[Delta]) -> Json:
        wanted, task = self.options.echo["response_format"], self.options.echo["task"]
        found, text = choices[0].result or {}, choices[0].text.strip()
        segments = [
            {"id": number} | {name: one.get(name) or blank for name, blank in _SEGMENT.items()}
            for number, one in enumerate(found.get("segments") or ())
        ]
        if wanted in ("srt", "vtt"):
            self.text = _subtitles(segments, wanted)
        elif wanted == "text":
            self.text = f"{text}\n"
        reply: Json = {"text": text}
        if wanted == "verbose_json":
            language = "english" if task == "translate" else found.get("language") or ""
            reply |= {"task": task, "language": language, "segments": segments}
            reply["duration"] = float(found.get("duration") or self.usage.audio_seconds)
        if task == "transcribe":
            reply["usage"] = {"type": "duration", "seconds": self.usage.audio_seconds}
        return reply

    def piece(self, delta: Delta) -> bytes:
        self._said += (text := delta.text.strip())
        return data_event({"type": "transcript.text.delta", "delta": text})

    def end(self) -> bytes:
        return data_event({"type": "transcript.text.done", "text": self._said}) + super().end()


def _subtitles(segments: list[Json], kind: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        time = f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"
        return f"{time}{',' if kind == 'srt' else '.'}{milliseconds:03}"

    cues = ["WEBVTT"] if kind == "vtt" else []
    for number, one in enumerate(segments, 1):
        # A blank line would end the cue, and an arrow begin another.
        words = " ".join(one["text"].split()).replace("-->", "->")
        heading = f"{number}\n" if kind == "srt" else ""
        cues.append(f"{heading}{clock(one['start'])} --> {clock(one['end'])}\n{words}")
    return "".join(f"{cue}\n\n" for cue in cues)
