"""A scripted language model on loopback, in OpenAI's and Anthropic's wire formats.

    with LLMServer(lambda request: request.verdicts(lambda criterion, response: criterion in response)) as server:
        judge = LLMJudge(**server.openai)  # or server.anthropic; both fit LLM(...) too

A script returns a dict (sent as JSON text), a string, None (null content), a `Stop` or an `Error`.
"""

import json
import re
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from lit_rubric.judges.client import PROBE

INPUT_TOKENS, OUTPUT_TOKENS = 100, 10  # what every reply reports


@dataclass(frozen=True)
class Error:
    status: int
    message: str = "scripted error"
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stop:
    """A reply that ends for another reason than being complete: "length" or "content_filter"."""

    reason: str
    text: str = ""


FAULTS = (Error(429, headers={"Retry-After": "0"}), Error(500), "Looks good to me!", None, {})


@dataclass(frozen=True)
class Request:
    path: str
    headers: dict[str, str]
    body: dict[str, Any]
    attempt: int
    """1 the first time that the server sees this body."""

    @property
    def text(self) -> str:
        """All messages, the system prompt first."""
        contents = [self.body.get("system", ""), *(message["content"] for message in self.body["messages"])]
        parts = (c if isinstance(c, str) else "".join(block["text"] for block in c) for c in contents)
        return "\n".join(filter(None, parts))

    @property
    def schema(self) -> dict[str, Any] | None:
        body = self.body
        if "response_format" in body:
            return body["response_format"]["json_schema"]["schema"]
        if native := body.get("output_format") or body.get("output_config", {}).get("format"):
            return native["schema"]
        return body["tools"][0]["input_schema"] if "tools" in body else None

    @property
    def is_probe(self) -> bool:
        """Whether the client is only asking if the service is up."""
        return self.text == PROBE["content"]

    def fenced(self, label: str) -> list[str]:
        """The texts that `fence(text, label)` put in the prompt."""
        return [m[2] for m in re.finditer(rf"<({label}-[0-9a-f]{{16}})>\n(.*?)\n</\1>", self.text, re.DOTALL)]

    @property
    def response(self) -> str:
        """What an `LLMJudge` is grading."""
        return self.fenced("response")[-1]

    @property
    def criteria(self) -> dict[str, str]:
        """An `LLMJudge`'s criteria, by their keys in the reply."""
        rubric = re.split(r"\n<response-[0-9a-f]{16}>\n", self.text)[0]
        return dict(re.findall(r"^(c\d+) \[(?:merit|fault)\] (.*)$", rubric, re.MULTILINE))

    def verdicts(self, rule: Callable[[str, str], Any]) -> dict[str, Any]:
        """The reply to an `LLMJudge`, from `rule(criterion, response)`."""
        response = self.response
        return {key: rule(criterion, response) for key, criterion in self.criteria.items()}


Script = Callable[[Request], Any]


def flaky(script: Script, share: float = 0.5) -> Script:
    """Fails the first attempt at that share of the requests, with each of `FAULTS` in turn."""
    seen = iter(range(1, 1 << 62))

    def unreliable(request: Request) -> Any:
        if request.attempt == 1 and int((n := next(seen)) * share) > int((n - 1) * share):
            return FAULTS[int(n * share) % len(FAULTS)]
        return script(request)

    return unreliable


class LLMServer(ThreadingHTTPServer):
    """Serves `script` on a free port, each request on its own thread. What the script raises is raised on exit."""

    request_queue_size = 512

    def __init__(self, script: Script, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.script = script
        self.requests: list[Request] = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.openai = {"model": "openai/gpt-4o-mini", "api_base": f"{self.url}/v1"}
        self.anthropic = {"model": "anthropic/claude-sonnet-4-6", "api_base": self.url}
        self._attempts: Counter[bytes] = Counter()
        self._errors: list[Exception] = []
        self._lock = threading.Lock()

    def __enter__(self) -> "LLMServer":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
        if self._errors:
            raise self._errors[0]

    def handle_error(self, *_: object) -> None:
        """A client that is killed or times out hangs up, which is no error."""

    def answer(self, path: str, headers: dict[str, str], body: bytes) -> tuple[Request, Any]:
        with self._lock:
            self._attempts[body] += 1
            request = Request(path, headers, json.loads(body), self._attempts[body])
            self.requests.append(request)
        try:
            return request, self.script(request)
        except Exception as error:
            if request.is_probe:  # a script need not expect one
                return request, "OK"
            self._errors.append(error)
            return request, Error(401, f"the script raised {error!r}")


class _Handler(BaseHTTPRequestHandler):
    server: LLMServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        request, reply = self.server.answer(self.path, headers, self.rfile.read(int(headers["content-length"])))
        if isinstance(reply, Error):
            body = {"type": "error", "error": {"type": "error", "message": reply.message}}
            self._send(reply.status, body, reply.headers)
        else:
            self._send(200, (_anthropic if self.path.endswith("/messages") else _openai)(request, reply), {})

    def _send(self, status: int, body: object, headers: dict[str, str]) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": str(len(data)), **headers}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


def _text(reply: Any) -> str | None:
    if isinstance(reply, Stop):
        return reply.text
    return reply if reply is None or isinstance(reply, str) else json.dumps(reply)


def _openai(request: Request, reply: Any) -> dict[str, Any]:
    message = {"role": "assistant", "content": _text(reply)}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 0,
        "model": request.body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": getattr(reply, "reason", "stop")}],
        "usage": {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    }


def _anthropic(request: Request, reply: Any) -> dict[str, Any]:
    stop = (
        {"length": "max_tokens", "content_filter": "refusal"}[reply.reason] if isinstance(reply, Stop) else "end_turn"
    )
    content: list[dict[str, Any]] = [] if reply is None else [{"type": "text", "text": _text(reply)}]
    if isinstance(reply, dict) and "tools" in request.body:  # how models without native schemas are asked
        content = [{"type": "tool_use", "id": "toolu_1", "name": request.body["tools"][0]["name"], "input": reply}]
        stop = "tool_use"
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": request.body["model"],
        "content": content,
        "stop_reason": stop,
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    }
