"""A member's view of the server."""

import json
import socket
from urllib.parse import urlsplit

import requests
from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"


def script(**settings):
    return f"@script {json.dumps(settings)}"


def chat_body(content="Hello", **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 4, **fields}


def events(response):
    """The JSON of each event of a stream; [DONE] is kept as text."""
    assert response.status_code == 200, response.text
    lines = (line[6:] for line in response.content.split(b"\n") if line.startswith(b"data: "))
    return ["[DONE]" if data == b"[DONE]" else json.loads(data) for data in lines]


def streamed_text(response, index=0):
    *chunks, last = events(response)
    assert last == "[DONE]", last
    choices = (
        choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index
    )
    return "".join(
        choice["text"] if "text" in choice else choice["delta"].get("content", "")
        for choice in choices
    )


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name.removeprefix("llm_server_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


class Client:
    def __init__(self, url, key, headers=None):
        self.url, self.key, self.headers = url, key, headers or {}

    def request(self, method, path, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.key}", **self.headers, **(headers or {})}
        return requests.request(
            method, self.url + path, headers=headers, **{"timeout": 100, **options}
        )

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body, headers=None, **options):
        data = body if isinstance(body, bytes) else json.dumps(body)
        return self.request("POST", path, headers, data=data, **options)

    def chat(self, content="Hello", headers=None, **fields):
        return self.post(CHAT, chat_body(content, **fields), headers)

    def complete(self, prompt="Once", headers=None, **fields):
        return self.post("/v1/completions", {"prompt": prompt, "max_tokens": 4, **fields}, headers)

    def usage(self):
        return self.get("/v1/usage").json()

    def open(self, body, path=CHAT, length=None, receive_buffer=None):
        """Sends a request on a bare socket, which the test reads and closes as it likes."""
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", urlsplit(self.url).port))
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {self.key}\r\n"
        head += "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        return connection

    def hold(self, **fields):
        """A request that runs, or waits, until its socket is closed."""
        return self.open(
            chat_body(script(pause=0.2), **{"max_tokens": 1000, "stream": True, **fields})
        )


def read_until(connection, marker):
    received = b""
    while marker not in received:
        piece = connection.recv(65536)
        assert piece, received
        received += piece
    return received
