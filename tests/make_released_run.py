"""Wrote fixtures/95b39ba.zip: a project folder whose run was killed in step 4, with its checkpoint at step 2.

    python tests/make_released_run.py tests/fixtures/95b39ba     # with that commit's lit-rubric installed

The fixture stands for the folders that users have. When a format changes, migrate on reading, and leave it as it is.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import yaml

import tiny
from llm_server import LLMServer

RUN = Path("trained/version_0")


def letters(request):
    """Grades by letter, and gold wants it twice. As ARBOR's model it writes rubrics that ask for a letter."""
    if request.criteria:
        needed = 2 if request.body["model"] == "gold" else 1
        return request.verdicts(lambda criterion, response: response.count(criterion[-1]) >= needed)
    if drafts := request.fenced("draft"):
        return {"rubrics": drafts}
    if request.fenced("better-attempt"):
        return {"rubric": "uses " + "abcd"[zlib.crc32(request.text.encode()) % 4]}
    letter = request.fenced("rubric")[0][-1]
    first, second = (request.fenced(f"{position}-attempt")[0].count(letter) for position in ("first", "second"))
    return {"winner": "tie" if first == second else "first" if first > second else "second"}


def start_fit(project, server, *arguments):
    """The server's address comes from the environment, since an `api_base` would put its port in the cache's keys."""
    environment = os.environ | {"HOSTED_VLLM_API_BASE": f"{server.url}/v1", "LIT_RUBRIC_CACHE": "cache"}
    return subprocess.Popen([sys.executable, "-m", "lit_rubric", "fit", *arguments], cwd=project, env=environment)


def write_inputs(project):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    shutil.copytree(tiny.model_dir(alphabet="abcdefstvyz .?", **shape), project / "model")
    for name, tasks in (("train", tiny.tasks(4)), ("val", tiny.tasks(4, "v"))):
        rubric = [{"criterion": criterion.text, "weight": criterion.weight} for criterion in tasks[0].rubric]
        rows = ({"id": task.id, "prompt": task.messages[0]["content"], "rubric": rubric} for task in tasks)
        (project / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def llm(name):
        return {"model": f"hosted_vllm/{name}", "input_price": 1.0, "output_price": 2.0}

    def judge(name):
        return {"class_path": "lit_rubric.LLMJudge", "init_args": llm(name)}

    arbor = {"llm": llm("critic"), "embedder": "model", "rules": {"consolidate_at": 2}}
    callbacks = [
        {"class_path": "GoldJudgeEvalCallback", "init_args": {"judge": judge("gold")}},
        {"class_path": "ArborBufferCallback", "init_args": arbor},
        *({"class_path": name} for name in ("RubricDropoutCallback", "Pow3rCallback", "EntropyMonitor")),
    ]
    policy = {"name": "model", "lora_rank": 2, "dtype": "float32"}
    training = {"group_size": 4, "max_new_tokens": 12, "learning_rate": 0.01, "lookahead": 1}
    trainer = {"max_steps": 4, "val_check_interval": 2, "accelerator": "cpu", "default_root_dir": str(RUN.parent)}
    config = {
        "model": {"policy": policy, "judge": judge("train"), **training},
        "data": {"train": "train.jsonl", "val": "val.jsonl", "prompts_per_step": 2},
        "trainer": trainer | {"callbacks+": callbacks},
    }
    (project / "run.yaml").write_text(yaml.safe_dump(config))


def write_project(project):
    def letters_until_step_4(request):
        if not request.criteria and (project / RUN / "train/step-000003.jsonl").exists():
            fit.kill()
        return letters(request)

    write_inputs(project)
    with LLMServer(letters_until_step_4) as server:
        fit = start_fit(project, server, "--config", "run.yaml")
        fit.wait()
    for events in list(project.rglob("events.*")):
        events.rename(events.with_name(events.name.replace(f".{socket.gethostname()}.", ".host.")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder))
        shutil.make_archive(sys.argv[1], "zip", folder)
