"""Loads each small local model once, on first use."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..errors import InputError

if TYPE_CHECKING:
    from sentence_transformers import CrossEncoder, SentenceTransformer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@functools.cache
def load_embedder(model: str = EMBEDDER, device: str = "cpu") -> "SentenceTransformer":
    from sentence_transformers import SentenceTransformer

    from .packed import pack

    with _loading(model):
        embedder: SentenceTransformer = SentenceTransformer(model, device=device)
    pack(embedder.transformers_model)
    return embedder


@functools.cache
def load_cross_encoder(model: str, device: str = "cpu") -> "CrossEncoder":
    import torch
    from sentence_transformers import CrossEncoder

    from .packed import pack

    native_bf16 = device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    with _loading(model):
        encoder: CrossEncoder = CrossEncoder(
            model, device=device, model_kwargs={"dtype": torch.bfloat16 if native_bf16 else torch.float32}
        )
    pack(encoder.transformers_model)
    return encoder


@contextmanager
def _loading(model: str) -> Iterator[None]:
    """Keeps loading from drawing over the progress bar, and turns a wrong name into one line."""
    from transformers.utils import logging

    bars_were_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {model}: {str(error).splitlines()[0]}") from error
    finally:
        if bars_were_on:
            logging.enable_progress_bar()
