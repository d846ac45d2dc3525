"""Data sets on the Hugging Face hub. Its libraries are slow to import, so only a hub source loads them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError

FILE = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")
SPLIT = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:/(?P<config>[\w.-]+))?:(?P<split>[\w.]+(?:\[[-\d%:]+\])?)")


def download_file(source: re.Match[str]) -> Path:
    from huggingface_hub import hf_hub_download

    with _asking_the_hub(source.string):
        return Path(hf_hub_download(source["repo"], source["path"], repo_type="dataset", revision=source["revision"]))


def read_split(source: re.Match[str]) -> Iterator[dict[str, Any]]:
    from datasets import load_dataset

    with _asking_the_hub(source.string):
        return iter(load_dataset(source["repo"], source["config"], split=source["split"]))


@contextmanager
def _asking_the_hub(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # these libraries' failures share no base class
        raise InputError(f"{source}: cannot get it from the hub: {' '.join(str(error).split())}") from error
