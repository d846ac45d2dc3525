"""Search-R1's protocol: the policy searches, reads and answers, all within one message."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..errors import require
from ..identity import digest
from ..types import Answer, Message, Observation, Passage, Task
from .answers import answer_criterion, exact_match, token_f1
from .base import Environment
from .bm25 import BM25Retriever
from .retrieval import Retriever

INSTRUCTIONS = (
    "Answer the question with the help of a search engine. To search, write <search>your query</search>, and the "
    "results will follow in an information block. You may search up to {max_searches} times. When you know enough, "
    "write <answer>your answer</answer>, with just a few words between the tags."
)

_EXAMPLE_QUESTION = "Which river flows through the city where Marie Curie was born?"
_EXAMPLE_SEARCHES = (
    ("Marie Curie birthplace", Passage("Marie Curie", "Marie Curie was a physicist and chemist, born in Warsaw.")),
    ("Warsaw river", Passage("Warsaw", "Warsaw, the capital of Poland, stands on the Vistula.")),
)
_EXAMPLE_ANSWER = "Vistula"

# Loose on purpose: a judge who reads the transcript would take `< Information >` for the real tag.
_TAG = re.compile(r"<[\s/]*(?:search|information|answer)\b[^<>]*>", re.IGNORECASE)
_ACTION = re.compile(r"<(search|answer)>(.*?)</\1>", re.DOTALL)
_TAG_OPENING = re.compile(r"<(?![\s=]*\d)")  # every < but a comparison with a number


class SearchEnv(Environment):
    """Questions with short answers, for which the policy may search. The reward is token F1."""

    stops = ("</search>", "</answer>")
    max_new_tokens = 3072

    def __init__(
        self,
        retriever: Retriever | None = None,
        max_searches: int = 4,
        top_k: int = 3,
        max_result_chars: int = 2000,
        instructions: str = INSTRUCTIONS,
        worked_example: bool = True,
    ) -> None:
        """
        Args:
            retriever: The search engine. By default, BM25 over the passages that the tasks bring.
            max_searches: Searches in an episode. One more ends it as invalid.
            top_k: Passages for each search.
            max_result_chars: Characters that the passages of one search share; 2000 is about 500 tokens of English.
            instructions: What the prompt says before the question. `{max_searches}` is filled in.
            worked_example: Show a solved question first. Small models seldom keep to the format without it.
        """
        for name, value in {"max_searches": max_searches, "top_k": top_k, "max_result_chars": max_result_chars}.items():
            require(value >= 1, f"SearchEnv: {name} must be at least 1, not {value}")
        self.retriever = BM25Retriever() if retriever is None else retriever
        self.remote = self.retriever.remote
        self.max_searches = max_searches
        self.top_k = top_k
        self.max_result_chars = max_result_chars
        self.instructions = instructions.replace("{max_searches}", str(max_searches))
        self.worked_example = worked_example

    def __repr__(self) -> str:
        limits = f"max_searches={self.max_searches}, top_k={self.top_k}, max_result_chars={self.max_result_chars}"
        retriever = f"{type(self.retriever).__name__} {getattr(self.retriever, 'digest', '')}".strip()
        return f"SearchEnv({retriever}, {limits})"

    def identity(self) -> dict[str, object]:
        """Where the index lies and how long a server is waited for change no result."""
        return {
            "retriever": type(self.retriever).__name__,
            "corpus": getattr(self.retriever, "digest", None),
            "max_searches": self.max_searches,
            "top_k": self.top_k,
            "max_result_chars": self.max_result_chars,
            "instructions": digest(self.instructions)[:8],
            "worked_example": self.worked_example,
        }

    def setup(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            require(task.answers, f"SearchEnv rewards the F1 of a short answer, but task {task.id} has no `answers`")
        self.retriever.setup(tasks)

    def pose(self, task: Task) -> Task:
        *earlier, question = task.messages
        first, *rest = [*self._example(), _ask(question["content"])]
        opening = Message(role="user", content=f"{self.instructions}\n\n{first['content']}".lstrip())
        return replace(task, messages=(*earlier, opening, *rest), rubric=(answer_criterion(task), *task.rubric))

    def step(self, task: Task, turns: Sequence[str], last: bool) -> Observation | Answer:
        searches = len(turns) - 1
        kind, text = _action(turns[-1])
        if kind == "search" and searches < self.max_searches and not last:
            return Observation(self._information(self.retriever.search(text, self.top_k)))
        if kind != "answer":
            return Answer("", valid=False, stats={"f1": 0.0, "exact_match": 0.0, "searches": searches})
        f1 = token_f1(text, task.answers)
        exact = exact_match(text, task.answers)
        return Answer(text, stats={"f1": f1, "exact_match": exact, "searches": searches})

    def _information(self, passages: Sequence[Passage]) -> str:
        lines = [f"Doc {rank} (Title: {hit.title}) {hit.text}" for rank, hit in enumerate(passages, 1)]
        unbroken = [" ".join(line.split()) for line in lines]
        escaped = [_TAG_OPENING.sub("&lt;", line) for line in unbroken]  # so that a passage cannot forge a tag
        body = "\n".join(_share(escaped, self.max_result_chars)) or "Nothing was found."
        return f"\n<information>\n{body}\n</information>\n"

    def _example(self) -> list[Message]:
        if not self.worked_example:
            return []
        # With one search allowed, the example must not show two.
        searches = _EXAMPLE_SEARCHES[-self.max_searches :]
        work = "".join(f"<search>{query}</search>{self._information([hit])}" for query, hit in searches)
        return [_ask(_EXAMPLE_QUESTION), Message(role="assistant", content=f"{work}<answer>{_EXAMPLE_ANSWER}</answer>")]


def _ask(question: str) -> Message:
    return Message(role="user", content=f"Question: {question}")


def _action(turn: str) -> tuple[str, str]:
    """A turn's kind and text. Any tag beyond one pair, such as a forged result, makes it invalid."""
    action = _ACTION.search(turn)
    if action and action[2].strip() and len(_TAG.findall(turn)) == 2:
        return action[1], action[2].strip()
    return "invalid", ""


def _share(lines: Sequence[str], max_chars: int) -> Sequence[str]:
    """Cuts the longest lines to one length, so that a long passage cannot crowd out the next."""
    for fitted, length in enumerate(sorted(map(len, lines))):
        share = max_chars // (len(lines) - fitted)
        if length > share:
            return [line[:share] for line in lines]
        max_chars -= length
    return lines
