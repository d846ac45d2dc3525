"""The help of `fit`, `validate` and `check`. It is written out, since the real parser takes seconds to import."""

import argparse
import textwrap

from .configs import shipped_names

FLAGS = {
    "--config": ("FILE", "A config's path, or a shipped one's name. Later configs and flags win."),
    "--ckpt_path": ("RUN", "A checkpoint, a run's folder or its best/. Its config is the default one."),
    "--without": ("CLASS", "Leave out a callback that a config lists."),
    "--secrets_from": ("SOURCE", "A config, or '${NAME}', with a value of which the run's config has only the digest."),
    "--seed_everything": ("N", "The run's seed, 0 by default."),
    "--print_config": ("", "Show the resolved config, and exit."),
    "--help_all": ("", "Describe every setting, with its type and default. This takes some seconds."),
}
CHECK_FLAGS = {"--time_step": ("", "Load the model, and time one real step with no judge.")}
SETTINGS = {
    "model": "judge env group_size max_new_tokens max_prompt_tokens temperature learning_rate warmup_steps schedule "
    "max_grad_norm lookahead val_samples budget fork",
    "model.policy": "name lora_rank lora_alpha adapter quantize dtype thinking gradient_checkpointing "
    "micro_batch_tokens cache_gib compile",
    "model.objective": "clip_low clip_high average kl scale_advantage std_floor",
    "data": "train val prompts_per_step val_size train_size split_seed",
    "trainer": "max_steps val_check_interval default_root_dir callbacks logger accelerator",
}
_ON_SETTINGS = """\
The trainer's other settings are Lightning's. A class's own follow it, as in
--model.judge.model NAME or --trainer.callbacks.fraction 0.5, and
--model.judge.help CLASS describes them."""


def show_help(command: str, summary: str) -> None:
    groups = [_listed(f"  --{group}.", names.split()) for group, names in SETTINGS.items()]
    settings = "\n".join(["settings, as keys of a config or as flags:", *groups])
    parser = argparse.ArgumentParser(
        prog=f"lit-rubric {command}",
        usage="%(prog)s --config FILE [--config FILE ...] [--SETTING VALUE ...]",
        description=summary,
        epilog="\n\n".join([settings, _ON_SETTINGS, _listed("shipped configs:", shipped_names())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for flag, (value, text) in (FLAGS | CHECK_FLAGS if command == "check" else FLAGS).items():
        if value:
            parser.add_argument(flag, metavar=value, help=text)
        else:
            parser.add_argument(flag, action="store_true", help=text)
    parser.print_help()
    parser.exit()


def _listed(title: str, names: list[str]) -> str:
    indent = " " * 24
    first = title.ljust(len(indent))
    return textwrap.fill(", ".join(names), 80, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)
