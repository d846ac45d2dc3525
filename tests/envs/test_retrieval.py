import json
import math
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lit_rubric import BM25Retriever, InputError, Passage, RunStopped, ServerRetriever, Task
from lit_rubric.envs import bm25
from retrieve_server import found, retrieve_server

APOLLO_8 = Passage("Apollo 8", "The first crew to orbit the Moon.")
APOLLO_9 = Passage("Apollo 9", "The first crew to fly the lander.")
KRAKOW = Passage("Kraków", "A city on the Vistula.")


def over(passages, index_dir):
    retriever = BM25Retriever(index_dir=str(index_dir))
    retriever.setup([Task(str(number), (), passages=(passage,)) for number, passage in enumerate(passages)])
    return retriever


def over_file(path):
    retriever = BM25Retriever(str(path), index_dir=str(path.parent / "index"))
    retriever.setup([Task("t", (), passages=(APOLLO_9,))])
    return retriever


def refuse(*args):
    raise AssertionError("the index should have been reused")


def test_ranking_is_bm25_with_ties_in_corpus_order_from_any_thread(tmp_path):
    rng = np.random.default_rng(0)
    texts = [[f"w{word}" for word in rng.integers(30, size=rng.integers(3, 12))] for _ in range(200)]
    passages = [Passage(f"t{number:03}", " ".join(words)) for number, words in enumerate(texts)]
    mean_length = np.mean([len(words) + 1 for words in texts])

    def expected(word):
        counts = {number: words.count(word) for number, words in enumerate(texts) if word in words}
        idf = math.log(1 + (len(texts) - len(counts) + 0.5) / (len(counts) + 0.5))
        damping = {number: 1.5 * (0.25 + 0.75 * (len(texts[number]) + 1) / mean_length) for number in counts}
        ranked = sorted(counts, key=lambda number: -idf * counts[number] / (counts[number] + damping[number]))
        return [passages[number] for number in ranked[:5]]

    retriever, queries = over(passages, tmp_path), [f"w{word}" for word in range(30)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda query: retriever.search(query, 5), queries)) == list(map(expected, queries))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("apollo 9", [APOLLO_9, APOLLO_8]),
        ("Who was first to orbit the Moon?", [APOLLO_8, APOLLO_9]),
        ("KRAKÓW", [KRAKOW]),
        ("zeppelin", []),
        ("the", []),
        ("?!", []),
    ],
)
def test_only_passages_that_match_are_returned(tmp_path, query, expected):
    assert over([APOLLO_8, APOLLO_9, KRAKOW], tmp_path).search(query, 10) == expected


def test_passages_are_the_same_only_if_title_and_text_are(tmp_path):
    distinct = [KRAKOW, Passage("Kraków", "Its Vistula bridges."), Passage("Warsaw", KRAKOW.text)]
    assert sorted(over(distinct * 2, tmp_path).search("Vistula", 10), key=distinct.index) == distinct


def test_the_index_is_reused_until_the_passages_or_the_format_change(tmp_path, monkeypatch):
    over([APOLLO_8, KRAKOW], tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(bm25, "_build", refuse)
        assert over([KRAKOW, APOLLO_8, KRAKOW], tmp_path).search("city", 3) == [KRAKOW]
    assert over([APOLLO_8, Passage("Kraków", "A town.")], tmp_path).search("city", 3) == []
    monkeypatch.setattr(bm25, "_FORMAT", bm25._FORMAT + 1)
    over([APOLLO_8, KRAKOW], tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_corpus_file_is_known_by_its_content_and_parsed_once(tmp_path, monkeypatch):
    path = tmp_path / "corpus.jsonl"
    path.write_text(2 * (json.dumps({"id": "0", "contents": '"Kraków"\nA city on the Vistula.'}) + "\n"))
    assert over_file(path).search("apollo city", 3) == [KRAKOW]

    before = path.stat()
    path.write_text(path.read_text().replace("city", "town"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert over_file(path).search("city", 3) == []

    monkeypatch.setattr(bm25, "load_passages", refuse)
    assert len(over_file(path.rename(tmp_path / "moved.jsonl")).search("town", 3)) == 1


def test_the_index_goes_to_the_cache_by_default(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_RUBRIC_CACHE", str(tmp_path))
    BM25Retriever().setup([Task("t", (), passages=(KRAKOW,))])
    assert len(list((tmp_path / "bm25").iterdir())) == 1


def test_a_failed_build_leaves_nothing_behind(tmp_path, monkeypatch):
    def disk_full(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(bm25, "_save_passages", disk_full)
    with pytest.raises(InputError, match="No space left"):
        over([KRAKOW], tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_two_runs_can_build_one_index_at_once(tmp_path, monkeypatch):
    both_writing, save = threading.Barrier(2, timeout=30), bm25._save_passages
    monkeypatch.setattr(bm25, "_save_passages", lambda *args: (both_writing.wait(), save(*args)))
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda _: over([KRAKOW], tmp_path).search("city", 1), range(2))) == [[KRAKOW]] * 2
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["passages.arrow", "data.csc.index.npy", "vocab.index.json"])
def test_a_damaged_index_is_named(tmp_path, name):
    over([KRAKOW], tmp_path)
    (file,) = tmp_path.glob(f"*/{name}")
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(InputError, match=f"{file.parent.name} is damaged"):
        over([KRAKOW], tmp_path)


def test_nothing_to_search_is_an_error(tmp_path):
    with pytest.raises(InputError, match="bring no passages"):
        BM25Retriever().setup([Task("t", ())])
    with pytest.raises(InputError, match="no words"):
        over([Passage("", "the?")], tmp_path)
    with pytest.raises(InputError, match="no such file"):
        over_file(tmp_path / "missing.jsonl")


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("urllib3.Retry.get_backoff_time", lambda self: 0)


def test_the_client_speaks_search_r1s_wire_format():
    dense = {"id": "7", "contents": f'"{KRAKOW.title}"\n{KRAKOW.text}'}
    sparse = {"title": APOLLO_8.title, "text": APOLLO_8.text, "contents": f'"{APOLLO_8.title}"\n{APOLLO_8.text}'}
    with retrieve_server(lambda _: found(dense, sparse, dense)) as (url, requests):
        assert ServerRetriever(url).search("Kraków", 2) == [KRAKOW, APOLLO_8]
    assert requests == [{"queries": ["Kraków"], "topk": 2, "return_scores": True}]


def test_passing_failures_are_retried(no_backoff):
    replies = iter([(503, b"busy"), None, (429, b"slow down"), found()])
    with retrieve_server(lambda _: next(replies)) as (url, requests):
        assert ServerRetriever(url, retries=3).search("q", 3) == []
    assert len(requests) == 4


@pytest.mark.parametrize(
    ("reply", "attempts", "message"),
    [
        ((500, b"out of memory"), 3, "HTTP 500.*out of memory"),
        (None, 3, "does not answer"),
        ((422, {"detail": "bad"}), 1, "HTTP 422"),
        ((200, b"<html>"), 1, "format.*<html>"),
        ((200, {"result": []}), 1, "format"),
        (found({"id": "7"}), 1, "format"),
    ],
)
def test_a_lasting_failure_stops_the_run(no_backoff, reply, attempts, message):
    with retrieve_server(lambda _: reply) as (url, requests), pytest.raises(RunStopped, match=message):
        ServerRetriever(url, retries=2).search("q", 3)
    assert len(requests) == attempts


def test_a_silent_server_times_out():
    released = threading.Event()
    with retrieve_server(lambda _: released.wait(30) and None) as (url, _):
        with pytest.raises(RunStopped, match="timed out"):
            ServerRetriever(url, timeout=0.05, retries=0).search("q", 3)
        released.set()


def test_a_wrong_address_fails_at_setup(monkeypatch):
    monkeypatch.setattr("urllib3.Retry.sleep", lambda *args: pytest.fail("setup should not wait"))
    with retrieve_server(lambda _: found()) as (url, _), pytest.raises(InputError, match="HTTP 404"):
        ServerRetriever(url.removesuffix("retrieve")).setup([])
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="does not answer"):
            ServerRetriever(f"http://127.0.0.1:{not_listening.getsockname()[1]}/retrieve").setup([])


@pytest.mark.parametrize("option", [{"url": "127.0.0.1/retrieve"}, {"timeout": 0}, {"retries": -1}])
def test_bad_server_options_are_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        ServerRetriever(**{"url": "http://127.0.0.1/retrieve", **option})
