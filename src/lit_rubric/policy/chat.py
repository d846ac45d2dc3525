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

_THINKING = re.compile(r"<think>.*?(</think>|\Z)", re.DOTALL)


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
        self.end_tokens = {token for end in ends for token in (end if isinstance(end, list) else [end])} - {None}
        controls = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        opening = self._render([{"role": "user", "content": "."}])
        self._starts_thinking = opening.rstrip().endswith("<think>")

    def prompt(self, messages: Sequence[Message]) -> tuple[int, ...]:
        """A control token that a message spells out, such as <|im_end|>, stays text."""
        spelled = [match for message in messages for match in self._control.findall(message["content"])]
        mark = "\ufdd0"  # a noncharacter, which stands in for them while the template is rendered
        while any(mark in message["content"] for message in messages):
            mark += "\ufdd1"
        marked = [Message(role=m["role"], content=self._control.sub(mark, m["content"])) for m in messages]
        tokens: list[int] = []
        for piece, control in zip(self._render(marked).split(mark), [*spelled, ""], strict=False):
            tokens += self.tokenizer.encode(piece, add_special_tokens=False, verbose=False) + self.plain(control)
        return tuple(tokens)

    def length_bound(self, messages: Sequence[Message], limit: int) -> int:
        """At least the prompt's length in tokens, and exact above `limit`. Most prompts need no tokenizing."""
        size = len(self._render(messages).encode()) + 1
        return size if size <= limit else len(self.prompt(messages))

    def plain(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))

    def visible(self, tokens: Sequence[int], first_turn: bool) -> str:
        """What the policy wrote, less its thinking and its end token. Thinking that never ends leaves nothing."""
        text = self.tokenizer.decode(tokens[:-1] if tokens[-1] in self.end_tokens else tokens)
        return _THINKING.sub("", "<think>" + text if first_turn and self._starts_thinking else text)

    def tokens_that_may_end(self, stops: Sequence[str]) -> set[int]:
        """Those that hold a stop's last character, or a part of some character."""
        if not stops:
            return set()
        endings = {stop[-1] if stop[-1].isascii() else end for stop in stops for end in (stop[-1], "\ufffd")}
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return {token for token, text in enumerate(texts) if not endings.isdisjoint(text)}

    def _render(self, messages: Sequence[Message]) -> str:
        return str(
            self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, enable_thinking=self._thinking
            )
        )
