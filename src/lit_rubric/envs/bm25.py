"""BM25 in the training process, over an index that is built once and then mapped from disk."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import bm25s
import numpy as np
import pyarrow as pa

from ..data.loading import load_passages
from ..errors import InputError, require
from ..files import cache_root, replacing
from ..types import Passage, Task
from .retrieval import Retriever

_FORMAT = 1  # part of every index's name: raise it when the tokens or the files change
_PASSAGES_FILE = "passages.arrow"
# bm25s's own pattern drops words of one character, and so cannot tell Apollo 8 from Apollo 9.
_tokenize = partial(bm25s.tokenize, token_pattern=r"\w+", stopwords="english", show_progress=False)

log = logging.getLogger(__name__)


class BM25Retriever(Retriever):
    """Ranks passages by BM25 over their title and text."""

    def __init__(self, corpus: str | None = None, index_dir: str | None = None) -> None:
        """
        Args:
            corpus: A file or hub source whose rows have `title` and `text`, or Search-R1's `contents`.
                By default, the passages that the tasks bring.
            index_dir: The folder that keeps indexes, one for each distinct corpus.
                By default, `bm25` in lit-rubric's cache.
        """
        self.corpus = corpus
        self.index_dir = Path(index_dir).expanduser() if index_dir else cache_root() / "bm25"

    def setup(self, tasks: Sequence[Task]) -> None:
        if self.corpus and (file := Path(self.corpus).expanduser()).is_file():
            key = _file_digest(file)  # far quicker than parsing it
        else:
            key = _digest(self._passages(tasks))
        self.digest = key[:12]
        folder = self.index_dir / f"v{_FORMAT}-{key[:32]}"
        if not folder.exists():
            distinct = list(dict.fromkeys(self._passages(tasks)))
            _build(distinct, folder)
        try:
            self._index = bm25s.BM25.load(folder, mmap=True)
            # bm25s can map the texts too, but its reader has one cursor, which threads would share.
            self._table = pa.ipc.open_file(pa.memory_map(str(folder / _PASSAGES_FILE))).read_all()
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"The index in {folder} is damaged; delete it to have it rebuilt: {error}") from error

    def search(self, query: str, top_k: int) -> list[Passage]:
        (words,) = _tokenize(query, return_ids=False)
        scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(words))  # [passages]
        # bm25s's own top-k pads with passages that match nothing, and breaks ties differently on different CPUs.
        rows = np.flatnonzero(scores > 0)
        if len(rows) > top_k:
            found = scores[rows]
            kth_best = np.partition(found, -top_k)[-top_k]
            rows = rows[found >= kth_best]
        best = rows[np.argsort(-scores[rows], kind="stable")[:top_k]]
        return [Passage(self._table["title"][row].as_py(), self._table["text"][row].as_py()) for row in best]

    def _passages(self, tasks: Sequence[Task]) -> Iterable[Passage]:
        if self.corpus:
            return load_passages(self.corpus)
        brought = {passage for task in tasks for passage in task.passages}
        require(
            brought,
            "These tasks bring no passages: give BM25Retriever a `corpus`, as in --model.env.retriever "
            "lit_rubric.BM25Retriever --model.env.retriever.corpus FILE, or use a ServerRetriever",
        )
        # In an order of their own, so that another held-out split gets the same index and the same results.
        return sorted(brought, key=lambda passage: (passage.title, passage.text))


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from error


def _digest(passages: Iterable[Passage]) -> str:
    digest = hashlib.sha256()
    for passage in passages:
        digest.update(json.dumps([passage.title, passage.text]).encode())
    return digest.hexdigest()


def _build(passages: Sequence[Passage], folder: Path) -> None:
    log.info("Indexing %d passages into %s", len(passages), folder)
    try:
        with replacing(folder) as draft:  # so that no run ever opens half an index
            _index(passages).save(draft)
            _save_passages(passages, draft / _PASSAGES_FILE)
    except OSError as error:
        if not folder.exists():  # or else another run was quicker, and its index is the same
            raise InputError(f"Cannot write an index in {folder.parent} (see `index_dir`): {error}") from error


def _index(passages: Sequence[Passage]) -> bm25s.BM25:
    tokens = _tokenize(f"{passage.title} {passage.text}" for passage in passages)
    require(tokens.vocab, "The corpus has no words to search for")
    index = bm25s.BM25(csc_backend="scipy")
    index.index(tokens, show_progress=False)
    return index


def _save_passages(passages: Sequence[Passage], path: Path) -> None:
    table = pa.table({"title": [passage.title for passage in passages], "text": [passage.text for passage in passages]})
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write(table)
