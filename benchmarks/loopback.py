"""A model on loopback that answers judges and ARBOR at random, in a process of its own."""

import contextlib
import multiprocessing
import random
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path


@contextlib.contextmanager
def judge_server(latency: float) -> Iterator[dict[str, str]]:
    """Gives the arguments for an `LLMJudge` or an `LLM`."""
    receiver, sender = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(sender, latency), daemon=True)
    process.start()
    try:
        yield receiver.recv()
    finally:
        process.terminate()


def _serve(sender: Connection, latency: float) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from llm_server import LLMServer, Request

    def script(request: Request) -> object:
        time.sleep(latency)
        rubric = f"Takes step {random.randrange(1000)}."
        arbor = {"winner": random.choice(["first", "second"]), "rubric": rubric, "rubrics": [rubric]}
        return {key: arbor.get(key, random.random() < 0.5) for key in request.schema["properties"]}

    server = LLMServer(script)
    sender.send(server.openai)
    server.serve_forever()
