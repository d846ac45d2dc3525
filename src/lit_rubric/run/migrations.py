"""Reads what earlier releases stored as today's formats. Nothing here needs torch."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from ..identity import Identity, concealed
from ..judges.secrets import public_params
from .spec import RunSpec

_PARAMS = re.compile(r"(?<=params=)\{.*\}")
_MODEL = re.compile(r"(LLM|Similarity|Entailment)Judge\('([^']+)'")
_PLAIN_SETTING = re.compile(r"(?:\(|, )(\w+)=(-?\d+(?:\.\d+)?(?:e-?\d+)?|[a-z-]+)(?=[,)])")


def manifest_from_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": 2, "spec": _spec(stored["identity"], stored["settings"]).to_dict(), "workdir": []}


def checkpoint_from_1(checkpoint: dict[str, Any]) -> None:
    """In place."""
    state = checkpoint["lit_rubric"]
    spec = _spec(state.pop("identity"), state.pop("settings"))
    state |= {"format": 2, "spec": spec.to_dict(), "split": None, "best": None}
    callbacks = checkpoint.get("callbacks", {})
    for saved in list(callbacks.values()):
        if saved.keys() >= {"history", "best", "alarm"}:  # the gold judge's, under whatever state_key
            state["best"] = saved.pop("best")
            saved["history"] = {"eval": saved["history"]}
            alarm = saved.pop("alarm")
            saved["alarms"] = {} if alarm is None else {"eval": alarm}
            callbacks["GoldJudgeEvalCallback"] = saved


def settings_that_1_implied(callback: Mapping[str, Any] | str) -> dict[str, Any]:
    """For a callback in a run's config.yaml, which lists every setting that its release had."""
    if isinstance(callback, Mapping) and callback["class_path"].endswith("ArborBufferCallback"):
        return {} if "std_floor" in callback["init_args"] else {"std_floor": 0.0}
    return {}


def _spec(identity: Mapping[str, Any], settings: Mapping[str, Any]) -> RunSpec:
    names = ("learning_rate", "warmup_steps", "max_grad_norm", "lookahead", "val_samples")
    own = {name: settings[name] for name in names} | {"schedule": "constant"}
    sampling = {name: value for name, value in settings["sampling"].items() if name != "thinking"}
    fork = re.fullmatch(r"step (\d+) of (\w+)", settings["forked_from"] or "")
    has_held_out = not identity["data.val"].startswith("0 tasks")
    return RunSpec(
        seed=identity["seed"],
        policy=dict(settings["policy"]),
        adapter=identity["adapter"].rpartition(", ")[0],
        judge=None if identity["model.judge"] == "None" else _identity(identity["model.judge"]),
        env=_identity(identity["model.env"]),
        defenses={key: _identity(text) for key, text in identity["defenses"].items()},
        gold_judges={"gold": _identity(identity["gold_judge"])} if "gold_judge" in identity else {},
        train=identity["data.train"],
        held_out={"val": identity["data.val"]} if has_held_out else {},
        settings=sampling | own | settings["objective"],
        forked_from=fork and fork[2],
        forked_at=fork and int(fork[1]),
    )


def _identity(text: str) -> Identity:
    """Format 1 kept a component's repr, or its class's name if it had none."""
    repr_digest = concealed(text)
    text = _PARAMS.sub(_without_secrets, text)
    name = re.split(r"\W", text)[0]
    settings: dict[str, Any] = dict(_PLAIN_SETTING.findall(text))
    if model := _MODEL.match(text):
        settings["model"] = model[2]
    return Identity(name, settings, None if text == name else text, from_repr=True, repr_digest=repr_digest)


def _without_secrets(params: re.Match[str]) -> str:
    try:
        return str(public_params(ast.literal_eval(params[0])))
    except (ValueError, SyntaxError, AttributeError):
        return params[0]
