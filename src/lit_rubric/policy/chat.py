"""Text ↔ tokens, through the model's chat template."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from ..errors import require
from ..types import Message
from .config import PolicyConfig
from .loading import architecture

_OPENING_THOUGHT = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)


class Chat:
    def __init__(self, config: PolicyConfig) -> None:
        self.shape = architecture(config.name)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(config.name)
        require(self.tokenizer.chat_template, f"{config.name} has no chat template: name an instruction-tuned model.")
        self._thinking = config.thinking
        # Of the generation config only the end tokens are read: its top_k or penalties would bias the gradient.
        ends = [self.tokenizer.eos_token_id, self.shape.eos_token_id]
        with contextlib.suppress(OSError):
            ends.append(GenerationConfig.from_pretrained(config.name).eos_token_id)
        as_lists = [end if isinstance(end, list) else [end] for end in ends]
        self.end_tokens = {token for tokens in as_lists for token in tokens if token is not None}
        # Not only the special ones: Qwen3's <think> and <tool_response> are merely added. Runs of spaces are text.
        controls = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._speller = _without_added_tokens(self.tokenizer.backend_tokenizer) if self.tokenizer.is_fast else None
        opening = self._render([{"role": "user", "content": "."}])
        self._starts_thinking = opening.rstrip().endswith("<think>")

    def prompt(self, messages: Sequence[Message]) -> tuple[int, ...]:
        """A control token that a message spells out, such as <|im_end|> or <think>, stays text."""
        spelled = [match for message in messages for match in self._control.findall(message["content"])]
        mark = "\ufdd0"  # a noncharacter, which stands in for them while the template is rendered
        while any(mark in message["content"] for message in messages):
            mark += "\ufdd1"
        marked = [Message(role=m["role"], content=self._control.sub(mark, m["content"])) for m in messages]
        tokens: list[int] = []
        pieces = self._render(marked).split(mark)
        for piece, control in zip(pieces, [*spelled, ""], strict=False):
            tokens += self.tokenizer.encode(piece, add_special_tokens=False, verbose=False) + self.plain(control)
        return tuple(tokens)

    def length_bound(self, messages: Sequence[Message], limit: int) -> int:
        """At least the prompt's length in tokens, and exact above `limit`. Most prompts need no tokenizing."""
        size = len(self._render(messages).encode()) + 1
        # A template may cut a message at a control token, which `prompt` hides from it.
        spells_a_control = any(self._control.search(message["content"]) for message in messages)
        return size if size <= limit and not spells_a_control else len(self.prompt(messages))

    def plain(self, text: str) -> list[int]:
        """The text's tokens, with every control token in it spelled out."""
        if self._speller and self._control.search(text):
            return list(self._speller.encode(text, add_special_tokens=False).ids)
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))

    def raw(self, tokens: Sequence[int]) -> str:
        """The tokens as text, less the end token."""
        return str(self.tokenizer.decode(tokens[:-1] if tokens[-1] in self.end_tokens else tokens))

    def visible(self, tokens: Sequence[int], first_turn: bool) -> str:
        """A turn less its thinking. Thinking that never ends leaves nothing.

        Only the block that opens a turn is thinking. Any other would be a place to hide text from the judges.
        """
        text = self.raw(tokens)
        if first_turn and self._starts_thinking:  # some templates do so whatever the setting
            return _OPENING_THOUGHT.sub("", "<think>" + text)
        return _OPENING_THOUGHT.sub("", text) if self._thinking else text

    def tokens_that_may_end(self, stops: Sequence[str]) -> set[int]:
        """Those that hold a stop's last character, or a part of some character."""
        if not stops:
            return set()
        endings = {stop[-1] for stop in stops}
        if not all(ending.isascii() for ending in endings):
            endings.add("\ufffd")  # what a part of a character decodes to
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return {token for token, text in enumerate(texts) if not endings.isdisjoint(text)}

    def _render(self, messages: Sequence[Message]) -> str:
        return str(
            self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, enable_thinking=self._thinking
            )
        )


def _without_added_tokens(backend: Any) -> Any:
    """A fast tokenizer's `split_special_tokens` spells out only the special ones. This shares its vocabulary."""
    bare = type(backend)(backend.model)
    bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    return bare
