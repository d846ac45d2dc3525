"""Times a whole GRPO step of lit-rubric and of TRL, side by side. See docs/performance.md."""

import contextlib
import logging
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
import transformers
from jsonargparse import auto_cli
from lightning.pytorch import Callback, Trainer
from loopback import judge_server
from tabulate import tabulate
from workloads import DEVICE, DTYPE, END, Workload, floor, now, save_model

from lit_rubric import LLM, GRPOModule, LLMJudge, PolicyConfig, RubricDataModule, Task
from lit_rubric.callbacks import ArborBufferCallback
from lit_rubric.policy.cache import Span
from lit_rubric.types import keyed_rng

_WARM_UP_TOKENS = 8
"""In TRL's first step, which is not timed."""


@dataclass
class Variant:
    """How lit-rubric runs.

    Args:
        ragged: End rows at log-normal lengths, whose mean is a third of the limit.
        nf4: Quantize the base.
        dtype: By default, what a run would take on this hardware.
        compile: On a GPU, take the fast path.
        memory_gib: Cap the CUDA allocator.
        judge_latency: Grade over HTTP on loopback, with replies that take this many seconds. By default, at once.
        lookahead: Batches sampled ahead.
        arbor: Add ARBOR, whose model answers at once on loopback.
    """

    ragged: bool = False
    nf4: bool = False
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    compile: bool = True
    memory_gib: float | None = None
    judge_latency: float | None = None
    lookahead: int = 0
    arbor: bool = False


@dataclass
class Timing:
    began: float = field(default_factory=now)
    ends: list[float] = field(default_factory=list)
    """When each step ended, so that what lies between two steps counts too."""
    sampling: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)

    def step(self, sampling: float, tokens: int) -> None:
        self.ends.append(now())
        self.sampling.append(sampling)
        self.tokens.append(tokens)
        on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self.peaks.append((torch.cuda.max_memory_allocated() if DEVICE == "cuda" else on_cpu) / 2**30)


def main(
    workloads: list[str],
    steps: int = 6,
    peers: list[Literal["trl", "trl-vllm"]] = ["trl"],  # noqa: B006
    peer_steps: int = 2,
    variant: Variant = Variant(),  # noqa: B008
) -> None:
    """Each trainer runs in a process of its own. A step's time is the median of all but the first.

    Args:
        workloads: Names (A, B, C, D, cpu, small), or "size,prompts,rollouts,prompt tokens,new tokens".
        steps: Of lit-rubric.
        peers: To time too, always at full length and with an instant reward. Pass [] for none.
        peer_steps: Of each peer.
    """
    rows = []
    for name in workloads:
        work = Workload.named(name)
        with tempfile.TemporaryDirectory() as folder:
            _apart(save_model, work.size, Path(folder, "model"))
            least = _apart(floor, work)
            timings = {"lit-rubric": _apart(ours, work, Path(folder), steps, variant)}
            timings |= {peer: _apart(trl, work, Path(folder), peer_steps, peer == "trl-vllm") for peer in peers}
        for trainer, timing in timings.items():
            spans = [later - earlier for earlier, later in zip(timing.ends, timing.ends[1:], strict=False)]
            step, sampling, tokens = map(statistics.median, (spans, timing.sampling[1:], timing.tokens[1:]))
            row = {"workload": name, "trainer": trainer, "step s": step, "range": f"{min(spans):.2f}-{max(spans):.2f}"}
            row |= {"sampling s": sampling, "tokens/s": round(tokens / step), "× floor": step / least}
            row |= {"peak GiB": timing.peaks[-1], "at step 2": timing.peaks[1]}
            rows.append(row | {"first update s": timing.ends[0] - timing.began if trainer == "lit-rubric" else None})
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))


def ours(work: Workload, folder: Path, steps: int, variant: Variant) -> Timing:
    timing = Timing()
    os.environ["LIT_RUBRIC_CACHE"] = str(folder / "cache")
    if variant.memory_gib:
        torch.cuda.set_per_process_memory_fraction(variant.memory_gib * 2**30 / torch.cuda.mem_get_info()[1])

    class Instant:
        async def grade(self, task: Task, response: str) -> list[float]:
            return [float(random.random() < 0.5) for _ in task.rubric]

    class Clock(Callback):
        def on_train_start(self, trainer: Trainer, module: Any) -> None:
            if variant.ragged:
                _end_rows_early(module)

        def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
            tokens = sum(episode.length for scored in outputs["scored"] for episode in scored.group.episodes)
            timing.step(module.latest["time/sample"], tokens)
            trainer.should_stop = trainer.global_step == steps  # so that the last step samples ahead like any other

    with contextlib.ExitStack() as servers:
        judge: Any = Instant()
        if variant.judge_latency is not None:
            judge = LLMJudge(**servers.enter_context(judge_server(variant.judge_latency)))
        callbacks: list[Callback] = [Clock()]
        if variant.arbor:
            llm = LLM(**servers.enter_context(judge_server(0)))
            callbacks.append(ArborBufferCallback(llm, rubrics=["Checks its facts.", "Keeps to the question."]))
        policy = PolicyConfig(
            str(folder / "model"), quantize="nf4" if variant.nf4 else None, dtype=variant.dtype, compile=variant.compile
        )
        lengths = {"max_new_tokens": work.new_tokens, "max_prompt_tokens": work.prompt_tokens}
        module = GRPOModule(policy, judge, group_size=work.group, lookahead=variant.lookahead, **lengths)
        settings = {"devices": 1, "default_root_dir": folder, "enable_progress_bar": False}
        trainer = Trainer(accelerator=DEVICE, max_steps=steps + variant.lookahead, callbacks=callbacks, **settings)
        trainer.fit(module, RubricDataModule(work.tasks(256), prompts_per_step=work.prompts, val_size=0))
    return timing


def _end_rows_early(module: Any) -> None:
    """Random weights hardly ever stop, so the end token replaces a drawn one. The sampler learns it no sooner."""
    decode, limit, sigma = module.policy.engine.decode, module.max_new_tokens, 0.6
    ends: WeakKeyDictionary[Span, int] = WeakKeyDictionary()
    rng = keyed_rng("lengths")

    def decode_with_ends(contexts: Any, *rest: Any) -> Any:
        draws = decode(contexts, *rest)
        for (_, own), (tokens, *_) in zip(contexts, draws, strict=True):
            if own not in ends:
                ends[own] = int(limit / 3 * rng.lognormal(-(sigma**2) / 2, sigma))
            if 0 <= (index := ends[own] - own.length) < len(tokens):
                tokens[index] = END
        return draws

    module.policy.engine.decode = decode_with_ends


def trl(work: Workload, folder: Path, steps: int, vllm: bool) -> Timing:
    """With TRL's default generation, and no gradient checkpointing, which lit-rubric does not use here either."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    timing, marks = Timing(), {}
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a graph for each new length, in the timed step

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        marks.update(sampled=now(), tokens=sum(map(len, completion_ids)))
        return [random.random() for _ in completion_ids]

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            length = work.new_tokens if timing.ends else _WARM_UP_TOKENS
            if not vllm:
                trainer.generation_config.max_new_tokens = trainer.generation_kwargs["max_new_tokens"] = length
            marks["began"] = now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timing.step(marks["sampled"] - marks["began"], marks["tokens"])

    at_once = min(8 if work.size == "4B" or DTYPE.itemsize == 4 else 16, work.prompts * work.group)  # to fit in memory
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": DTYPE},
        bf16=torch.bfloat16 == DTYPE,
        max_steps=steps,
        num_generations=work.group,
        max_completion_length=work.new_tokens,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=work.prompts * work.group // at_once,
        gradient_checkpointing=False,
        use_cpu=DEVICE == "cpu",
        use_vllm=vllm,
        vllm_mode="colocate",
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    prompts = Dataset.from_dict({"prompt": work.texts(work.prompts * steps)})
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = GRPOTrainer(str(folder / "model"), reward, config, prompts, callbacks=[Clock()], peft_config=lora)
    trainer.train()
    return timing


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quieten) as process:
        return process.submit(function, *arguments).result()


def _quieten() -> None:
    logging.disable(logging.INFO)
    transformers.logging.disable_progress_bar()


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
