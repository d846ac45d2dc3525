"""Times BM25Retriever on a synthetic corpus: python benchmarks/retrieval.py [--passages N]

Words follow Zipf's law, in the queries too. None is a stop word, so the commonest are in nearly every passage.
"""

import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from jsonargparse import auto_cli

from lit_rubric import BM25Retriever

VOCABULARY = 1_000_000
BATCH, BATCHES = 128, 5


def texts(count: int, shortest: int, longest: int, seed: int) -> Iterator[str]:
    rng = np.random.default_rng(seed)
    cumulative = np.cumsum(1 / np.arange(1, VOCABULARY + 1))
    for length in rng.integers(shortest, longest + 1, count):
        ranks = np.searchsorted(cumulative, rng.random(length) * cumulative[-1])
        yield " ".join(f"w{rank}" for rank in ranks.tolist())


def write_corpus(path: Path, passages: int) -> None:
    with path.open("w") as file:
        for title, text in zip(texts(passages, 1, 3, seed=0), texts(passages, 80, 120, seed=1), strict=True):
            print(json.dumps({"title": title, "text": text}), file=file)


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def report(what: str, wall: float, cpu: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{what}: {wall:.2f} s, {cpu:.2f} s of CPU, peak memory so far {peak / 1e9:.2f} GB", flush=True)


def set_up(what: str, corpus: Path) -> BM25Retriever:
    retriever = BM25Retriever(str(corpus), index_dir=str(corpus.parent / "index"))
    start = clocks()
    retriever.setup([])
    report(what, *clocks() - start)
    return retriever


def build(corpus: Path) -> None:
    files = set_up("Build the index", corpus).index_dir.glob("*/*")
    size = sum(file.stat().st_size for file in files)
    print(f"On disk: corpus {corpus.stat().st_size / 1e9:.2f} GB, index {size / 1e9:.2f} GB", flush=True)


def query(corpus: Path) -> None:
    retriever = set_up("Open it again", corpus)
    timings = []
    for batch in range(BATCHES):
        queries = list(texts(BATCH, 4, 8, seed=2 + batch))
        start = clocks()
        for text in queries:
            retriever.search(text, top_k=3)
        timings.append(clocks() - start)
    report(f"{BATCH} queries, median of {BATCHES} batches", *map(statistics.median, zip(*timings, strict=True)))


def main(passages: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder) / "corpus.jsonl"
        write_corpus(corpus, passages)
        for phase in build, query:
            with ProcessPoolExecutor(1) as process:  # a process each, for a peak memory each
                process.submit(phase, corpus).result()


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
