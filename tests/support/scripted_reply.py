"""One reply of the scripted engine, in vLLM's shapes."""

import asyncio
import time


class Refusal(Exception):
    def __init__(self, message, param=None, status=400):
        self.status = status
        self.body = {
            "error": {"message": message, "type": "BadRequestError", "param": param, "code": status}
        }


def text_of(prompt):
    if isinstance(prompt, str):
        return prompt
    if prompt and isinstance(prompt[0], int):
        return " ".join(f"t{token}" for token in prompt)
    return "\n".join(text_of(part.get("content") or part.get("text") or "") for part in prompt)


class Generation:
    def __init__(self, engine, peer, body, chat, script, prompts, sizes, limit):
        self.engine, self.peer, self.body, self.chat, self.script = engine, peer, body, chat, script
        self.prompts, self.sizes, self.n = prompts, sizes, body.get("n", 1)
        self.stream = body.get("stream")
        said, self.finish, self.stop = engine.tokens(script, limit, body.get("stop") or ())
        self.steps = [{"reasoning": piece} for piece in script["reasoning"]]
        self.steps += [{"content": token} for token in said]
        for index, (name, pieces) in enumerate(script["calls"]):
            opening = {
                "index": index,
                "id": f"{script['call_id']}{index}",
                "type": "function",
                "function": {"name": name},
            }
            self.steps += [{"tool_calls": [opening]}]
            self.steps += [
                {"tool_calls": [{"index": index, "function": {"arguments": p}}]} for p in pieces
            ]
        self.steps = script["steps"] or self.steps or [{"content": ""}]
        self.head = {
            "id": "engine-id",
            "created": 1,
            "model": body.get("model"),
            "prompt_token_ids": None,
        }

    async def run(self):
        script, indexes = self.script, range(len(self.prompts) * self.n)
        crashes = self.engine.crashes
        if self.stream:
            self.peer.begin_stream()
        due = time.monotonic() + script["first"] + script["prefill"] * sum(self.sizes)
        if script["lockstep"]:
            due += -due % script["pause"]
        for made, step in enumerate(self.steps):
            if made == script["hang_after"]:
                await asyncio.sleep(3600)
            if due > time.monotonic():
                await asyncio.sleep(due - time.monotonic())
            due += script["pause"]
            self.engine.crashes += bool(made and script["crashes"])
            if made == script["cut_after"] or self.engine.crashes > crashes:
                return self.peer.transport.close()
            if made == script["error_after"]:
                await self.peer.event(Refusal("EngineCore died", status=500).body)
                return self.peer.end_stream()
            self.engine.counts["tokens"] += len(indexes)
            for index in indexes if self.stream else ():
                if self.chat and not made:
                    await self.chunk(index, {"role": "assistant", "content": ""}, 0, False)
                if "reasoning" in step and self.body.get("include_reasoning") is False:
                    continue
                await self.chunk(index, step, made + 1, made + 1 == len(self.steps))
        usage = {
            "prompt_tokens": sum(self.sizes),
            "completion_tokens": len(self.steps) * len(indexes),
        }
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        usage["prompt_tokens_details"] = {"cached_tokens": script["cached"]}
        last = {
            **self.head,
            "usage": usage | script["usage"],
            "system_fingerprint": "vllm-0.32.0-abc",
        }
        if not self.stream:
            kind = "chat.completion" if self.chat else "text_completion"
            return self.peer.reply(
                {**last, "object": kind, "choices": list(map(self.whole, indexes))}
            )
        if (self.body.get("stream_options") or {}).get("include_usage"):
            await self.peer.event({**last, "choices": []})
        return self.peer.end_stream()

    def choice(self, index, message, tokens, first, last, name):
        choice = {"index": index, "logprobs": None, "finish_reason": None, "token_ids": None}
        if last and not self.script["unfinished"]:
            choice.update(finish_reason=self.finish, stop_reason=self.stop)
        wanted = self.body.get("logprobs")
        top = self.body.get("top_logprobs") or 1
        if self.chat:
            if wanted and tokens:
                entries = [
                    {"token": token, "logprob": -0.5, "bytes": list(token.encode())}
                    for token in tokens
                ]
                choice["logprobs"] = {
                    "content": [{**entry, "top_logprobs": [entry] * top} for entry in entries]
                }
            return {**choice, name: message}
        echo = [text_of(self.prompts[index // self.n])] if first and self.body.get("echo") else []
        if wanted is not None:
            choice["logprobs"] = {
                "tokens": echo + tokens,
                "token_logprobs": [None] * len(echo) + [-0.5] * len(tokens),
                "top_logprobs": [None] * len(echo) + [{token: -0.5} for token in tokens],
                "text_offset": [
                    len("".join((echo + tokens)[:i])) for i in range(len(echo + tokens))
                ],
            }
        return {**choice, "text": "".join(echo) + message["content"]}

    async def chunk(self, index, step, made, last):
        tokens = [step["content"]] if made and "content" in step else []
        chunk = {**self.head, "object": "chat.completion.chunk" if self.chat else "text_completion"}
        chunk["choices"] = [self.choice(index, step, tokens, made == 1, last, "delta")]
        if (self.body.get("stream_options") or {}).get("continuous_usage_stats"):
            size = self.sizes[index // self.n]
            chunk["usage"] = {
                "prompt_tokens": size,
                "completion_tokens": made,
                "total_tokens": size + made,
            }
        await self.peer.event(chunk, self.script["bytewise"])

    def whole(self, index):
        tokens = [step["content"] for step in self.steps if "content" in step]
        message = {"role": "assistant", "content": "".join(tokens), "audio": None}
        message["reasoning"] = "".join(self.script["reasoning"]) or None
        if self.script["calls"]:
            message["tool_calls"] = [
                {
                    "id": f"{self.script['call_id']}{i}",
                    "type": "function",
                    "function": {"name": name, "arguments": "".join(pieces)},
                }
                for i, (name, pieces) in enumerate(self.script["calls"])
            ]
        return self.choice(index, message, tokens, True, True, "message")
