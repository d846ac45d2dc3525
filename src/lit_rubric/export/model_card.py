"""An export's README. It is meant to be published, so it takes from a run only what cannot be private."""

import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
from huggingface_hub import ModelCardData

from ..identity import Identity
from ..run.spec import RunSpec, eval_prefixes

_SCORES = {"train_judge": "Training judge", "gold_judge": "Gold judge", "overclaim": "Overclaim"}
_NUMBER_OR_WORD = r"-?\d+(\.\d+)?(e-?\d+)?|[a-z-]+"


def model_card(spec: RunSpec, step: int, metrics: Mapping[str, float], folder: str, best: bool, merged: bool) -> str:
    base = spec.policy["name"]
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
    scores = []
    for held_out, prefix in eval_prefixes(spec.held_out).items():
        for metric, title in _SCORES.items():
            if (tag := f"{prefix}/{metric}") in metrics:
                name = title if len(spec.held_out) == 1 else f"{title}, on {_code_span(held_out)}"
                scores.append((name, metrics[tag], metrics.get(f"{tag}_se")))
    return templates.get_template("model_card.md.jinja").render(
        metadata=metadata.to_yaml(),
        run=spec,
        policy=spec.policy,
        sampling=spec.settings,
        step=step,
        scores=scores,
        folder=folder,
        best=best,
        merged=merged,
    )


def _public(component: Identity) -> str:
    """Its class, with its model's own name or else its numbers and bare words."""
    if isinstance(model := component.settings.get("model"), str) and not model.startswith("<digest"):
        details = [re.split(r"[/\\]", model.rstrip("/"))[-1]]
    else:
        own = {key: value for key, value in component.settings.items() if "." not in key and value is not None}
        details = [f"{key}={value}" for key, value in own.items() if re.fullmatch(_NUMBER_OR_WORD, str(value))]
    return f"{component.name}({', '.join(details)})" if details else component.name


def _code_span(text: str) -> str:
    """Markdown shows it as it is, whatever it holds."""
    text = " ".join(text.split())
    longest = max(map(len, re.findall("`+", text)), default=0)
    return f"{'`' * (longest + 1)} {text} {'`' * (longest + 1)}" if longest else f"`{text}`"
