"""Data sets on the Hugging Face hub. Its libraries are slow to import, so only a hub source loads them."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError

FILE = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")
SPLIT = re.compile(r"(?P<name>(?P<repo>\w[\w.-]*/[\w.-]+)(?:/(?P<config>[\w.-]+))?):(?P<split>[\w.]+(?:\[[-\d%:]+\])?)")


def download_file(source: re.Match[str]) -> Path:
    from huggingface_hub import hf_hub_download

    with _asking_the_hub(source.string):
        return Path(hf_hub_download(source["repo"], source["path"], repo_type="dataset", revision=source["revision"]))


def read_split(source: re.Match[str]) -> Iterator[dict[str, Any]]:
    import datasets

    with _asking_the_hub(source.string), ExitStack() as restore:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            restore.callback(datasets.enable_progress_bars)
        rows = datasets.load_dataset(source["repo"], source["config"], split=source["split"])
    yield from rows


@contextmanager
def _asking_the_hub(source: str) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    hub_log = logging.getLogger("huggingface_hub.utils._http")
    hub_log.addFilter(_not_about_signing_in)
    try:
        with disable_progress_bars():
            yield
    except Exception as error:  # these libraries' failures share no base class
        raise InputError(f"{source}: cannot get it from the hub: {' '.join(str(error).split())}") from error
    finally:
        hub_log.removeFilter(_not_about_signing_in)


def _not_about_signing_in(record: logging.LogRecord) -> bool:
    """The hub urges every anonymous user to get a token. Its other warnings, such as retries, are worth seeing."""
    return "unauthenticated requests" not in record.getMessage()
