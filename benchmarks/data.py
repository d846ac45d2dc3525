"""Time and peak memory of loading, each in a fresh process: python benchmarks/data.py [jsonl parquet csv corpus]"""

import argparse
import csv
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lit_rubric.data.loading import load_passages, load_tasks

CRITERIA = 8
FILLER = "explains the matter in plain and checkable words "


def rows(count: int) -> Iterator[dict[str, Any]]:
    for task in range(count):
        rubric = [{"criterion": f"Point {item} of {task} {FILLER}", "weight": item + 1} for item in range(CRITERIA)]
        yield {"prompt": f"Question {task} {FILLER * 4}", "rubric": rubric}


def write_jsonl(path: Path, count: int) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows(count))


def write_parquet(path: Path, count: int) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path)


def write_csv(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["prompt", "criterion", "weight"])
        table.writerows([row["prompt"], *item.values()] for row in rows(count) for item in row["rubric"])


def write_corpus(path: Path, count: int) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps({"id": n, "contents": f'"Title {n}"\n{FILLER * 12}'}) + "\n" for n in range(count))


CASES = {
    "jsonl": ("tasks.jsonl", write_jsonl, load_tasks, (30_000, 300_000)),
    "parquet": ("tasks.parquet", write_parquet, load_tasks, (30_000, 300_000)),
    "csv": ("tasks.csv", write_csv, load_tasks, (30_000, 300_000)),
    "corpus": ("corpus.jsonl", write_corpus, load_passages, (100_000, 1_000_000)),
}


def measure(load: Callable[[Path], Any], path: Path) -> str:
    start = time.perf_counter()
    count = sum(1 for _ in load(path))
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts KiB
    size = path.stat().st_size / 2**20
    return f"{path.name:14} {count:9,} loaded  file {size:4.0f} MiB  {seconds:5.1f} s  peak {peak:5.0f} MiB"


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    for case in parser.parse_args().cases:
        name, write, load, counts = CASES[case]
        for count in counts:
            with tempfile.TemporaryDirectory() as folder:
                in_fresh_process(write, Path(folder, name), count)
                print(in_fresh_process(measure, load, Path(folder, name)), flush=True)


if __name__ == "__main__":
    main()
