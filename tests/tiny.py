"""Tiny random models with a character-level tokenizer, a toy rubric, and a short way to train on it."""

import functools
import os
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import Trainer, seed_everything
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from lit_rubric import Criterion, GRPOModule, PolicyConfig, RubricDataModule, Task

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ENDS = (0, 2)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
_HOME = tempfile.TemporaryDirectory(prefix="lit-rubric-tests")


@functools.cache
def model_dir(family="qwen3", words=(), alphabet=string.ascii_lowercase + " .?", **shape):
    """A saved model whose tokens are the alphabet's characters and the words. Other characters read as '?'."""
    vocabulary = {token: i for i, token in enumerate(dict.fromkeys([*SPECIALS, *alphabet, "?"]))}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens(SPECIALS, special_tokens=True)
    tokenizer.add_tokens(list(words))
    defaults = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": 2,
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **defaults | shape))
        for name, weight in model.named_parameters():  # so that a forgotten bias or norm shows
            if name.endswith("bias") or "norm" in name:
                weight.data += 0.1 * torch.randn_like(weight)
    # Settings that would bias training if the sampler read them.
    model.generation_config = GenerationConfig(eos_token_id=list(ENDS), do_sample=True, top_k=1, repetition_penalty=2.0)
    folder = tempfile.mkdtemp(dir=_HOME.name)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tasks(count=8, prefix="t"):
    """Six letters to use and one to avoid, behind prompts of several lengths."""
    rubric = (*(Criterion(f"has {letter}") for letter in "abcdef"), Criterion("has z", -1.0))
    names = [f"{prefix}{string.ascii_lowercase[i % 26] * (1 + i // 26)}" for i in range(count)]
    return [Task(n, ({"role": "user", "content": f"{n} say{' more' * (i % 3)}"},), rubric) for i, n in enumerate(names)]


class LetterJudge:
    """Credits a criterion when the response holds its last word."""

    def __init__(self):
        self.calls = 0

    async def grade(self, task, response):
        self.calls += 1
        return [float(criterion.text.split()[-1] in response) for criterion in task.rubric]


def module(policy=None, **settings):
    policy = PolicyConfig(**{"name": model_dir(), "lora_rank": 4, "lora_alpha": 8, "dtype": "float32"} | (policy or {}))
    defaults = {"judge": LetterJudge(), "group_size": 4, "max_new_tokens": 10, "learning_rate": 1e-2}
    return GRPOModule(policy, **defaults | settings)


def data(**settings):
    return RubricDataModule(**{"train": tasks(), "val": tasks(4, "v"), "prompts_per_step": 2} | settings)


def trainer(root, callbacks=(), steps=3, **settings):
    defaults = {"accelerator": "cpu", "devices": 1, "enable_progress_bar": False, "default_root_dir": Path(root)}
    return Trainer(max_steps=steps, callbacks=list(callbacks), **defaults | settings)


def fit(root, callbacks=(), steps=3, *, model=None, datamodule=None, seed=0, ckpt_path=None, **trainer_settings):
    """Trains under a plain Trainer, and gives the module."""
    seed_everything(seed, verbose=False)
    model = model or module()
    trainer(root, callbacks, steps, **trainer_settings).fit(model, datamodule or data(), ckpt_path=ckpt_path)
    return model


def same_weights(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def curve(model, tag):
    """{step: value} from the run's metrics."""
    return {row["step"]: row[tag] for row in model.run.folder.read_metrics() if tag in row}


def without_a_compiler(program, folder):
    """Runs Python code with `folder` as its argument, no C compiler and nothing compiled earlier. Gives its log."""
    hidden = {"CC": "no-such-cc", "CXX": "no-such-cxx", "TRITON_INTERPRET": "0"}
    caches = {"TRITON_CACHE_DIR": str(folder / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    command = [sys.executable, "-c", program, str(folder)]
    ran = subprocess.run(
        command, env=os.environ | hidden | caches, cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stderr
