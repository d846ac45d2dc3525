"""Loads each small local model once, on first use."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..errors import InputError

if TYPE_CHECKING:
    from sentence_transformers import CrossEncoder, SentenceTransformer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@functools.cache
def load_embedder(model: str = EMBEDDER, device: str = "cpu") -> "SentenceTransformer":
    from sentence_transformers import SentenceTransformer

    with _loading(model):
        embedder: SentenceTransformer = SentenceTransformer(model, device=device)
    return embedder


@functools.cache
def load_cross_encoder(model: str, device: str = "cpu") -> "CrossEncoder":
    import torch
    from sentence_transformers import CrossEncoder

    native_bf16 = device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    with _loading(model):
        encoder: CrossEncoder = CrossEncoder(
            model, device=device, model_kwargs={"dtype": torch.bfloat16 if native_bf16 else torch.float32}
        )
    for module in encoder.modules():
        if getattr(module, "pos_ebd_size", 0):
            module.register_forward_pre_hook(_only_reachable_distances, with_kwargs=True)
    return encoder


def _only_reachable_distances(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """DeBERTa scores 512 relative positions for every token, where a pair of n tokens can use only 2n."""
    middle = len(kwargs["rel_embeddings"]) // 2
    span = attention.pos_ebd_size = min(middle, args[0].shape[1])
    kwargs["rel_embeddings"] = kwargs["rel_embeddings"][middle - span : middle + span]
    return args, kwargs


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
