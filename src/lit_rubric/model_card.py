"""An export's README. It is meant to be published, so it takes from a run only what cannot be private."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import ModelCardData

_SCORES = {"eval/train_judge": "Training judge", "eval/gold_judge": "Gold judge", "eval/overclaim": "Overclaim"}
_MODEL = re.compile(r"(?:LLM|Similarity|Entailment)Judge\('([^']+)'")
_PLAIN_SETTING = re.compile(r"(?:\(|, )(\w+=(?:-?\d+(?:\.\d+)?(?:e-?\d+)?|[a-z-]+))(?=[,)])")


def model_card(
    state: Mapping[str, Any], step: int, figures: Mapping[str, float], folder: str, best: bool, merged: bool
) -> str:
    identity, settings = state["identity"], state["settings"]
    base = settings["policy"]["name"]
    metadata = ModelCardData(
        base_model=None if Path(base).exists() else base,  # the hub refuses a card whose base is not a hub id
        library_name="transformers" if merged else "peft",
        pipeline_tag="text-generation",
        tags=["lit-rubric", "grpo"],
    )
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"code": _code_span, "public": _public, "repr": repr}
    scores = [(name, figures[tag], figures.get(f"{tag}_se")) for tag, name in _SCORES.items() if tag in figures]
    return templates.get_template("model_card.md.jinja").render(
        metadata=metadata.to_yaml(),
        run=identity,
        policy=settings["policy"],
        sampling=settings["sampling"],
        step=step,
        scores=scores,
        folder=folder,
        best=best,
        merged=merged,
    )


def _public(description: str) -> str:
    """A repr, cut down to its class, and its model's own name or its numbers and bare words."""
    name = re.split(r"\W", description)[0]
    model = _MODEL.match(description)
    details = [re.split(r"[/\\]", model[1].rstrip("/"))[-1]] if model else _PLAIN_SETTING.findall(description)
    return f"{name}({', '.join(details)})" if details else name


def _code_span(text: str) -> str:
    """Markdown shows it as it is, whatever it holds."""
    text = " ".join(text.split())
    longest = max(map(len, re.findall("`+", text)), default=0)
    return f"{'`' * (longest + 1)} {text} {'`' * (longest + 1)}" if longest else f"`{text}`"
