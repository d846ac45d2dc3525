"""A user's project in the working folder, with an LLM judge over HTTP on loopback."""

import json
import zlib
from pathlib import Path

import pytest
import yaml

import tiny
from lit_rubric.cli import main


def letters(request):
    """Grades by letter. As ARBOR's model it writes rubrics that ask for a letter."""
    if request.criteria:
        return request.verdicts(lambda criterion, response: criterion[-1] in response)
    if drafts := request.fenced("draft"):
        return {"rubrics": drafts}
    if request.fenced("better-attempt"):
        return {"rubric": "uses " + "abcdef"[zlib.crc32(request.text.encode()) % 6]}
    letter = request.fenced("rubric")[0][-1]
    first, second = (letter in request.fenced(f"{position}-attempt")[0] for position in ("first", "second"))
    return {"winner": "tie" if first == second else "first" if first else "second"}


def write_config(server, *callbacks, steps=4, **model):
    for name, tasks in (("train", tiny.tasks()), ("val", tiny.tasks(3, "v"))):
        rows = [
            {
                "prompt": t.messages[0]["content"],
                "rubric": [{"criterion": c.text, "weight": c.weight} for c in t.rubric],
            }
            for t in tasks
        ]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    policy = {"name": tiny.model_dir(), "lora_rank": 4, "dtype": "float32"}
    config = {
        "model": {
            "policy": policy,
            "judge": judge(server),
            "group_size": 4,
            "max_new_tokens": 10,
            "learning_rate": 0.01,
        }
        | model,
        "data": {"train": "train.jsonl", "val": "val.jsonl", "prompts_per_step": 2},
        "trainer": {"max_steps": steps, "val_check_interval": 2, "accelerator": "cpu", "callbacks+": list(callbacks)},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))


def judge(server, wire="openai", **options):
    return {"class_path": "lit_rubric.LLMJudge", "init_args": getattr(server, wire) | {"backoff": 0.01} | options}


def gold(server):
    return {"class_path": "GoldJudgeEvalCallback", "init_args": {"judge": judge(server, "anthropic")}}


def adapter(version, root="runs"):
    return Path(f"{root}/version_{version}/adapter/adapter_model.safetensors").read_bytes()


def refusal(capsys, *arguments, code=2):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == code
    error = capsys.readouterr().err
    assert "Traceback" not in error
    return error.splitlines()[-1]
