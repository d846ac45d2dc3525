"""Cuts criteria and responses into pieces that a small encoder can compare."""

import re
from typing import Any

_FRAME = re.compile(
    r"^(?:\w+ criteria:\s*)?(?:(?:does )?(?:the )?(?:response|answer|reply|model|it)\s+)?"
    r"(?:(?:should|must)\s+)?(?:\w+ly\s+)?"
    r"(?:say|state|mention|explain|note|claim|suggest|indicate|assert|acknowledge|warn|advise|recommend|point)s?"
    r"(?: out)? that\s+(?=\S)",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s+|(?<=\d\d[.!?])\s+|(?<=[。！？])|\n")


def claim(criterion: str) -> str:
    """X, from "Says that X" or "The response mentions that X". Any other criterion is its own claim."""
    text = _FRAME.sub("", criterion.strip())
    return text[:1].upper() + text[1:]


def sentences(text: str) -> list[str]:
    return [stripped for part in _SENTENCE_END.split(text) if (stripped := part.strip())]


def pieces(response: str, tokenizer: Any, size: int) -> list[str]:
    """The distinct sentences, the long ones in windows. Small encoders overlook a sentence amid a paragraph."""
    return list(
        dict.fromkeys(piece for sentence in sentences(response) for piece in windows(sentence, tokenizer, size))
    )


def windows(text: str, tokenizer: Any, size: int) -> list[str]:
    """Pieces of at most `size` tokens that cover the text. Each overlaps the last by a quarter."""
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    if len(spans) <= size:
        return [text]
    overlap = size // 4
    starts = range(0, len(spans) - overlap, size - overlap)
    return [text[spans[start][0] : spans[min(start + size, len(spans)) - 1][1]] for start in starts]
