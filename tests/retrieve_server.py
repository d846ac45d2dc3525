"""A scripted stand-in for Search-R1's retrieval server, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def found(*documents):
    return 200, {"result": [[{"document": document, "score": 1.0} for document in documents]]}


@contextmanager
def retrieve_server(reply):
    """Yields the address and the requests so far. `reply(request)` gives a status and a body, or None to hang up."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request)
            if answer := reply(request) if self.path == "/retrieve" else (404, {"detail": "Not Found"}):
                status, body = answer
                with suppress(ConnectionError):  # the client may have timed out
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/retrieve", requests
        finally:
            server.shutdown()
