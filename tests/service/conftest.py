import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def hooks():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            server.posts.append((self.path, body))
            time.sleep(30 if self.path == "/stuck" else 0)
            self.send_response(404 if self.path == "/gone" else 204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
    server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}"
    server.config = {"webhooks": [f"{server.url}/stuck", server.url], "min_free_disk_bytes": 0}
    server.alerts = lambda: [json.loads(body) for path, body in server.posts if path == "/"]
    server.told = lambda: [(alert["event"], alert["status"]) for alert in server.alerts()]
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
