"""Times what a run does beside single-turn steps: a gold evaluation, a checkpoint, and search rollouts."""

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from jsonargparse import auto_cli
from lightning.pytorch import Callback, LightningModule, Trainer
from loopback import judge_server
from workloads import DEVICE, Workload, now, save_model

import lit_rubric as lr
from lit_rubric.callbacks import GoldJudgeEvalCallback


def evaluation(workload: str = "small", prompts: int = 1000) -> None:
    """The second evaluation of a run, with both judges on loopback, and the checkpoint after it.

    Args:
        workload: As in step.py.
        prompts: Held out.
    """
    work = Workload.named(workload)
    tasks = work.tasks(work.prompts + prompts)
    data = lr.RubricDataModule(tasks[: work.prompts], tasks[work.prompts :], work.prompts)
    with judge_server(0) as server:
        gold = GoldJudgeEvalCallback(lr.LLMJudge(**server, cache=False))
        module, checkpoint = _fit(work, data, [gold], judge=lr.LLMJudge(**server, cache=False))
    times = module.latest
    print(f"{prompts} prompts: sampling and training judge {times['time/eval']:.2f} s, gold {times['time/gold']:.2f} s")
    print(f"checkpoint: {checkpoint}")


def search(workload: str = "small,16,8,64,512", passage_words: int = 30) -> None:
    """The second step of a run whose episodes search four times with BM25.

    Args:
        workload: As in step.py. Its new tokens include the results.
        passage_words: In each of a result's three passages.
    """
    work = Workload.named(workload)
    corpus = Workload(work.size, 1, 1, passage_words, 0).texts(10_000, seed=1)
    passages = tuple(lr.Passage("", text) for text in corpus)
    tasks = [lr.Task(task.id, task.messages, answers=("t1",)) for task in work.tasks(work.prompts)]
    tasks[0] = lr.Task("0", tasks[0].messages, answers=("t1",), passages=passages)
    data = lr.RubricDataModule(tasks, prompts_per_step=work.prompts, val_size=0)
    times = _fit(work, data, [], env=_Searching())[0].latest
    written = times["train/length"] * work.prompts * work.group
    print(f"{times['train/searches']:.1f} searches and {times['train/length']:.0f} written tokens an episode")
    print(f"sampling {times['time/sample']:.2f} s, {written / times['time/sample']:.0f} written tokens/s")


class _Searching(lr.Environment):
    """Random weights write no tags, so a few words end a turn, and the whole turn is the query."""

    stops = ("t55", "t66", "t77")

    def setup(self, tasks: Sequence[lr.Task]) -> None:
        self.retriever = lr.BM25Retriever()
        self.retriever.setup(tasks)

    def step(self, task: lr.Task, turns: Sequence[str], last: bool) -> lr.Observation | lr.Answer:
        if last or len(turns) == 5:
            return lr.Answer(turns[-1], stats={"searches": len(turns) - 1})
        return lr.Observation(" ".join(passage.text for passage in self.retriever.search(turns[-1], 3)))


class _TimedCheckpoint(lr.RunCallback):
    """The run saves its checkpoint and its adapter between these two hooks."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = now()

    def on_run_end(self, run: lr.Run) -> None:
        self.result = f"{now() - self._began:.2f} s, {run.folder.checkpoint.stat().st_size / 2**20:.0f} MiB"


def _fit(work: Workload, data: lr.RubricDataModule, callbacks: list[Callback], **parts: Any) -> tuple[Any, str]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIT_RUBRIC_CACHE"] = folder
        save_model(work.size, Path(folder, "model"))
        policy = lr.PolicyConfig(str(Path(folder, "model")))
        module = lr.GRPOModule(policy, group_size=work.group, max_new_tokens=work.new_tokens, **parts)
        checkpoint = _TimedCheckpoint()
        settings = {"devices": 1, "default_root_dir": folder, "enable_progress_bar": False}
        Trainer(accelerator=DEVICE, max_steps=2, callbacks=[*callbacks, checkpoint], **settings).fit(module, data)
    return module, checkpoint.result


if __name__ == "__main__":
    logging.disable(logging.INFO)
    transformers.logging.disable_progress_bar()
    auto_cli([evaluation, search])
