"""Stands in for vLLM where timing or faults matter. tests/real checks that it answers alike.

It says "w0 w1 w2 ..." up to max_tokens. A prompt can script its own reply: it ends in
`@script {...}`, whose entries override SETTINGS. POST /_set changes SETTINGS; GET /_state reports.
"""

import argparse
import asyncio
import base64
import email
import os
import struct
from collections import deque
from contextlib import nullcontext
from urllib.parse import parse_qsl

import orjson

from tests.support.scripted_http import Peer
from tests.support.scripted_reply import Generation, Refusal, text_of

SETTINGS = {
    "say": None,  # the tokens
    "length": None,  # end by itself after this many
    "width": 0,  # pad each token to this many characters
    "first": 0,  # seconds before the first token
    "prefill": 0,  # more of them, for each prompt token
    "pause": 0,  # seconds between tokens
    "lockstep": False,  # all streams get their tokens at the same moments, as from vLLM
    "dimensions": 3,  # of an embedding
    "matryoshka": True,  # else it refuses `dimensions`
    "page": None,  # answer a POST with this status, and HTML
    "reasoning": [],
    "calls": [],  # [name, [pieces of the arguments]]
    "call_id": "call",  # and a number
    "prompt_tokens": None,
    "cached": 0,
    "cut_after": None,  # close the connection after this many tokens
    "crashes": False,  # after its first token, every open reply is cut off
    "hang_after": None,
    "error_after": None,
    "stream_error": None,  # a stream's only event, as tabbyAPI sends it
    "unfinished": False,  # give no finish reason
    "status": None,  # fail with this status
    "failures": None,  # ... only this many times
    "bytewise": False,
    "template": True,
    "trust_templates": True,
    "old_context_rule": False,
    "healthy": True,
    "version": None,
    "record": True,
    "kv_tokens": None,  # if set, it has /metrics, which tell this size
    "pacer": None,  # and this value of the pacer's gauge
    "one_at_a_time": False,  # requests queue, as in an engine whose cache is full
    "models": None,  # in place of the list in /v1/models
    "steps": None,  # a stream's deltas, as they are
    "one_system": False,  # its template refuses a system message that is not the first
    "sees_images": True,
    "reasoning_parser": True,
    "usage": {},  # replaces counts in the reply
    "refuses": [],  # [field, its values or null for all, the error's message]
    "ignores": [],  # fields
    "root": "/v1",  # of its routes
    "bare_list": False,  # /v1/models is an array, as Together's is
    "list_status": 200,
    "next": None,  # settings for the next chat that offers tools, and for that one alone
    "drops_speech": False,  # verbose_json lacks a sentence, as when Whisper writes no end time
}
VOCABULARY = 49152
SPEECH_ROUTES = {"/v1/audio/transcriptions", "/v1/audio/translations"}


def check_like_vllm(body, chat):
    stop = body.get("stop") or []
    rules = {
        "stop": len(stop) > 4 or "" in stop,
        "top_p": not 0 < body.get("top_p", 1) <= 1,
        "repetition_penalty": body.get("repetition_penalty", 1) <= 0,
        "frequency_penalty": abs(body.get("frequency_penalty", 0)) > 2,
        "tools": body.get("tools") == [],
        "tool_choice": body.get("tool_choice", "none") != "none" and not body.get("tools"),
        "top_logprobs": chat and body.get("top_logprobs") and not body.get("logprobs"),
        "n": body.get("n", 1) > 1 and body.get("temperature") == 0,
        "stream_options": body.get("stream_options") and not body.get("stream"),
        "max_tokens": body.get("max_tokens", 1) < (0 if body.get("echo") else 1),
        "min_tokens": body.get("min_tokens", 0) > body.get("max_tokens", 2**31),
    }
    for name, broken in rules.items():
        if broken:
            raise Refusal(f"{name} is not valid", name)


def prompts_of(value):
    return [value] if isinstance(value, str) or isinstance(value[0], int) else value


def size_of(prompt):
    is_ids = isinstance(prompt, list) and isinstance(prompt[0], int)
    return len(prompt) if is_ids else len(text_of(prompt)) // 4 + 1


class Engine:
    def __init__(self, options):
        self.options = options
        self.settings = {**SETTINGS, **orjson.loads(options.settings)}
        self.requests = deque(maxlen=2000)
        self.adapters = {}
        self.crashes = 0
        self.counts = dict.fromkeys(
            ("running", "peak", "aborted", "served", "tokens", "loads", "listings"), 0
        )
        self.failures = {}
        self.turn = asyncio.Lock()

    def script(self, text):
        if "@script " not in text:
            return self.settings
        line = text.rpartition("@script ")[2].partition("\n")[0]
        return {**self.settings, **orjson.loads(line)}

    async def handle(self, peer, method, path, headers, raw):
        key, root = os.environ.get("VLLM_API_KEY"), self.settings["root"]
        if root != "/v1" and not path.startswith("/_"):
            path = f"/v1{path.removeprefix(root)}" if path.startswith(root) else "/nowhere"
        if key and path.startswith("/v1") and headers.get("authorization") != f"Bearer {key}":
            return peer.reply({"error": "Unauthorized"}, 401)
        routes = (
            {"/v1/embeddings", "/v1/rerank"}
            if self.options.embed
            else {"/v1/completions", "/v1/chat/completions"}
        )
        routes = SPEECH_ROUTES if self.options.speech else routes
        if method == "GET":
            return peer.reply(*self.get(path, routes))
        if path == "/api/v1/generate":
            return peer.reply(self.petals(dict(parse_qsl(raw.decode()))))
        if path in SPEECH_ROUTES & routes:
            return peer.reply(*self.transcribe(path, headers, raw))
        body = orjson.loads(raw)
        if path == "/_set":
            self.settings.update(body)
            self.counts["peak"] = self.counts["running"]
            return peer.reply({})
        if self.settings["record"]:
            self.requests.append({"path": path, "headers": headers, "body": body})
        if self.settings["page"]:
            return peer.reply(b"<html>No such model or page</html>", self.settings["page"])
        try:
            if path.endswith("_lora_adapter"):
                return peer.reply(await self.change_adapters(path, body))
            if path not in (*routes, "/tokenize", "/detokenize"):
                return peer.reply({"detail": "Not Found"}, 404)
            if body.get("model") not in (None, self.options.model, *self.adapters):
                raise Refusal(f"The model `{body['model']}` does not exist.", "model", 404)
            self.check_template(body)
            body = {name: one for name, one in body.items() if name not in self.settings["ignores"]}
            if "max_completion_tokens" in body:
                body["max_tokens"] = body["max_completion_tokens"]
            if path == "/tokenize":
                text = body.get("messages") or body["prompt"] or " "
                count = self.script(text_of(text))["prompt_tokens"] or size_of(text)
                return peer.reply({"count": count, "tokens": list(text_of(text).encode()[:200])})
            if path == "/detokenize":
                return peer.reply({"prompt": "".join(chr(token % 128) for token in body["tokens"])})
            if path == "/v1/rerank":
                return peer.reply(self.rerank(body))
            if path == "/v1/embeddings":
                return peer.reply(self.embed(body))
            return await self.generate(peer, body, "chat" in path)
        except Refusal as refusal:
            return peer.reply(refusal.body, refusal.status)

    def get(self, path, routes):
        if path == "/_state":
            state = {"requests": list(self.requests), "adapters": self.adapters, "pid": os.getpid()}
            return {**self.counts, **state}, 200
        if path == "/version" and self.settings["version"]:
            return {"version": self.settings["version"]}, 200
        if path == "/health":
            return {}, 200 if self.settings["healthy"] else 503
        if path == "/metrics" and self.settings["kv_tokens"]:
            size, pacer = self.settings["kv_tokens"], self.settings["pacer"]
            return (
                f'vllm:cache_config_info{{engine="0",kv_cache_size_tokens="{size}"}} 1.0\n'
                f'vllm:generation_tokens_total{{engine="0"}} {self.counts["tokens"]}\n'
                f'vllm:num_requests_running{{engine="0"}} {self.counts["running"]}\n'
                + f'llm_server_pacer{{engine="0"}} {pacer}\n'
                * (pacer is not None)
            ).encode(), 200
        if path == "/v1/models":
            base = {
                "id": self.options.model,
                "root": "/srv/weights",
                "max_model_len": self.options.context,
            }
            loras = [
                {"id": name, "parent": base["id"], "max_model_len": None} for name in self.adapters
            ]
            listing = self.settings["models"] or [base, *loras]
            listing = listing if self.settings["bare_list"] else {"object": "list", "data": listing}
            self.counts["listings"] += 1
            return listing, self.settings["list_status"]
        return {"detail": "Not Found"}, 405 if path in routes else 404

    def check_template(self, body):
        messages = body.get("messages", ())
        for field, values, message in self.settings["refuses"]:
            if field in body and (values is None or body[field] in values):
                raise Refusal(message.replace("VALUE", str(body[field])))
        if self.settings["one_system"] and any(one["role"] == "system" for one in messages[1:]):
            raise Refusal("System message must be at the beginning.")
        if not self.settings["sees_images"] and b'"image_url"' in orjson.dumps(messages):
            raise Refusal(f"{self.options.model} is not a multimodal model")
        if not self.settings["reasoning_parser"] and "thinking_token_budget" in body:
            raise Refusal("thinking_token_budget is set but reasoning_config is not configured.")
        if "chat_template" in body and not self.settings["trust_templates"]:
            raise Refusal("Refused request with untrusted chat template.")
        if "messages" in body and not self.settings["template"] and "chat_template" not in body:
            raise Refusal("As of transformers v4.44, default chat template is no longer allowed")

    async def change_adapters(self, path, body):
        if "unload" in path:
            self.adapters.pop(body["lora_name"], None)
            return "Success"
        self.counts["loads"] += 1
        await asyncio.sleep(0.2)
        if body["lora_name"] in self.adapters:
            raise Refusal("The lora adapter has already been loaded.")
        self.adapters[body["lora_name"]] = body["lora_path"]
        return "Success"

    def petals(self, form):
        self.requests.append({"path": "/api/v1/generate", "body": form})
        script = self.script(form["inputs"])
        if script["status"]:
            return {"ok": False, "traceback": 'Traceback:\n  File "/home/petals/http_api.py"'}
        return {"ok": True, "outputs": "".join(self.tokens(script, int(form["max_new_tokens"]))[0])}

    def transcribe(self, path, headers, raw):
        message = email.message_from_bytes(
            f"Content-Type: {headers['content-type']}\n\n".encode() + raw
        )
        form = {
            part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
            for part in message.get_payload()
        }
        seconds = round(len(form.pop("file")) / 32000)
        self.requests.append(
            {"path": path, "body": {name: one.decode() for name, one in form.items()}}
        )
        if form["response_format"] == b"json":
            return {"text": " One. Two.", "usage": {"type": "duration", "seconds": seconds}}, 200
        segments = [
            {
                "id": at,
                "start": at * 1.5,
                "end": at * 1.5 + 1.5,
                "text": text,
                "no_speech_prob": None,
            }
            for at, text in enumerate([" One.", " Two."])
        ][: 1 if self.settings["drops_speech"] else 2]
        return {
            "text": "".join(one["text"] for one in segments),
            "duration": str(seconds),
            "language": "en",
            "segments": segments,
        }, 200

    @staticmethod
    def rerank(body):
        """A document's score is how often it holds the query."""
        scores = [document.count(body["query"]) for document in body["documents"]]
        results = [{"index": at, "relevance_score": score} for at, score in enumerate(scores)]
        results.sort(key=lambda result: -result["relevance_score"])
        return {"results": results, "usage": {"total_tokens": sum(map(size_of, body["documents"]))}}

    def embed(self, body):
        if "dimensions" in body and not self.settings["matryoshka"]:
            raise Refusal(
                "Model 'a' does not support Matryoshka embeddings; dimensions must be unset"
            )
        sizes = list(map(size_of, prompts_of(body["input"])))
        more = [-0.012345678901234567] * (self.settings["dimensions"] - 3)
        vectors = [[float(size), 0.5, -1.0, *more] for size in sizes]
        if body.get("encoding_format") == "base64":
            vectors = [base64.b64encode(struct.pack("<3f", *vector)).decode() for vector in vectors]
        data = [
            {"index": i, "object": "embedding", "embedding": one} for i, one in enumerate(vectors)
        ]
        return {
            "id": "embd-1",
            "data": data,
            "usage": {"prompt_tokens": sum(sizes), "completion_tokens": 0},
        }

    @staticmethod
    def tokens(script, limit, stops=()):
        said = script["say"]
        if said is None:
            said = [
                (f" w{i}" if i else "w0").ljust(script["width"])
                for i in range(min(script["length"] or limit + 1, limit + 1))
            ]
        finish, said = "length" if len(said) > limit else "stop", said[:limit]
        whole = "".join(said) if stops else ""
        for at, stop in sorted((whole.find(stop), stop) for stop in stops if stop in whole):
            kept = []
            for token in said:
                kept.append(token[:at])
                at -= len(token)
                if at < 0:
                    return kept, "stop", stop
        return said, finish, None

    async def generate(self, peer, body, chat):
        check_like_vllm(body, chat)
        prompts = [body["messages"]] if chat else prompts_of(body["prompt"])
        script = self.script(text_of(prompts[0][-1:] if chat else prompts[0]))
        if body.get("tools") and self.settings["next"]:
            script, self.settings["next"] = script | self.settings["next"], None
        sizes = [script["prompt_tokens"] or size_of(prompt) for prompt in prompts]
        sizes[0] += len(body.get("suffix", "")) // 4
        if "response_format" in body and "Do not write JSON" in text_of(prompts[0]):
            script = script | {"say": ['{"trial": true}'], "status": None, "calls": []}
        context, limit = (
            self.options.context,
            body.get("max_tokens", self.options.context if chat else 16),
        )
        rule = f"This model's maximum context length is {context} tokens. However, "
        if max(sizes) >= context:
            raise Refusal(f"{rule}your prompt contains {max(sizes)} input tokens.", "input_tokens")
        too_long = "max_tokens" in body and max(sizes) + limit > context
        if script["old_context_rule"] == "vague" and too_long:
            raise Refusal(f"{rule}you requested {limit} output tokens, and a long prompt.")
        if script["old_context_rule"] and too_long:
            asked = f"({max(sizes)} in the messages, {limit} in the completion)"
            raise Refusal(f"{rule}you requested {max(sizes) + limit} tokens {asked}.")
        if script["status"]:
            name = text_of(prompts[0])
            self.failures[name] = self.failures.get(name, 0) + 1
            if self.failures[name] <= (script["failures"] or 10**9):
                raise Refusal(
                    'It broke at /opt/vllm/core.py\n  File "/opt/vllm/x.py"',
                    status=script["status"],
                )
        if any(int(token) >= VOCABULARY for token in body.get("logit_bias", ())):
            refusal = Refusal("logit_bias contains out-of-vocab token ids", "logit_bias")
            if not body.get("stream"):
                raise refusal
            peer.begin_stream()
            await peer.event(refusal.body)
            return peer.end_stream()
        if script["stream_error"]:
            peer.begin_stream()
            await peer.event({"error": script["stream_error"]})
            return peer.end_stream()
        sequences = len(prompts) * body.get("n", 1)
        self.counts["running"] += sequences
        self.counts["peak"] = max(self.counts["peak"], self.counts["running"])
        try:
            limit = min(limit, context - max(sizes))
            async with self.turn if script["one_at_a_time"] else nullcontext():
                await Generation(self, peer, body, chat, script, prompts, sizes, limit).run()
            self.counts["served"] += 1
        except asyncio.CancelledError:
            self.counts["aborted"] += 1
        finally:
            self.counts["running"] -= sequences
        return None


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--load", type=float, default=0)
    parser.add_argument("--embed", action="store_true")
    parser.add_argument("--speech", action="store_true")
    parser.add_argument("--settings", default="{}")
    engine = Engine(parser.parse_args())
    await asyncio.sleep(engine.options.load)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: Peer(engine), "127.0.0.1", engine.options.port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
