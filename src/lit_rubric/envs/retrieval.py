"""What a search engine must offer, and the client for Search-R1's retrieval server."""

from collections.abc import Sequence
from typing import Protocol

import urllib3
from pydantic import BaseModel, ValidationError

from ..data.schemas import PASSAGES
from ..errors import InputError, RunStopped, require
from ..types import Passage, Task

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_KEPT_CONNECTIONS = 64


class Retriever(Protocol):
    """A search engine. A subclass needs to write only `search`."""

    remote: bool = False
    """Whether `search` waits on a network. It is then called from several threads at once."""
    digest: str = ""
    """Of the passages, if `setup` knows them. A run does not resume on others."""

    def setup(self, tasks: Sequence[Task]) -> None:
        """Called once before the model loads, with the training and the held-out tasks."""

    def search(self, query: str, top_k: int) -> list[Passage]:
        """At most `top_k` passages, the best first. A failure raises, since an empty list says that nothing matches."""
        raise NotImplementedError


class _Hit(BaseModel):
    document: dict[str, object]


class _Reply(BaseModel):
    result: tuple[list[_Hit]]


class ServerRetriever(Retriever):
    """Searches through a server that speaks Search-R1's `/retrieve`."""

    remote = True

    def __init__(self, url: str, timeout: float = 60.0, retries: int = 6) -> None:
        """
        Args:
            url: The endpoint's full address, such as http://127.0.0.1:8000/retrieve.
            timeout: Seconds to wait for the server in each attempt.
            retries: Further attempts after a time-out, a lost connection or a passing HTTP error, 0, 2, 4, 8…
                seconds apart. The run stops when they are spent.
        """
        require(url.startswith(("http://", "https://")), f"ServerRetriever: url must start with http(s)://: {url!r}")
        require(timeout > 0, f"ServerRetriever: timeout must be positive, not {timeout}")
        require(retries >= 0, f"ServerRetriever: retries must be 0 or more, not {retries}")
        self.url = url
        self._pool = urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS, timeout=timeout)
        self._retry = urllib3.Retry(
            retries,
            allowed_methods=["POST"],
            status_forcelist=_TRANSIENT_STATUSES,
            backoff_factor=1.0,
            raise_on_status=False,
        )

    def setup(self, tasks: Sequence[Task]) -> None:
        """Tries one search, so that a wrong address fails at once and before the model loads."""
        try:
            self._ask("capital of France", 1, self._retry.new(connect=0))
        except RunStopped as error:
            raise InputError(str(error)) from error

    def search(self, query: str, top_k: int) -> list[Passage]:
        return self._ask(query, top_k, self._retry)

    def _ask(self, query: str, top_k: int, retry: urllib3.Retry) -> list[Passage]:
        server = f"The retrieval server at {self.url}"
        body = {"queries": [query], "topk": top_k, "return_scores": True}
        try:
            response = self._pool.request("POST", self.url, json=body, retries=retry)
        except urllib3.exceptions.HTTPError as error:
            raise RunStopped(f"{server} does not answer: {error.__cause__ or error}") from error
        excerpt = response.data[:200].decode(errors="replace")
        if response.status != 200:
            raise RunStopped(f"{server} answered HTTP {response.status}: {excerpt!r}")
        try:
            (hits,) = _Reply.model_validate_json(response.data).result
            return [PASSAGES.parse(hit.document, server).passage() for hit in hits[:top_k]]
        except (ValidationError, InputError) as error:
            raise RunStopped(f"{server} did not answer in the format of Search-R1's /retrieve: {excerpt!r}") from error
