"""`export`: picks the policy to write from a run's checkpoint."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import transformers

from ..export.folder import Snapshot, export_policy
from ..run.checkpoint import SavedRun
from ..run.console import show_messages


def export(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-rubric export", description="Write a run's policy, with its tokenizer and a model card."
    )
    parser.add_argument("source", type=Path, metavar="RUN_OR_CHECKPOINT", help="A run's folder, or a .ckpt file.")
    parser.add_argument("out", type=Path, metavar="OUT", help="The folder to write, which must be new or empty.")
    parser.add_argument("--best", action="store_true", help="The best policy by the gold judge, and not the last.")
    parser.add_argument("--merge", action="store_true", help="A whole model in float32, and not a PEFT adapter.")
    options = parser.parse_args(arguments)
    show_messages()
    transformers.logging.disable_progress_bar()

    snapshot = Snapshot.of(SavedRun.open(options.source.expanduser()), options.best)
    export_policy(snapshot, options.out.expanduser(), options.merge)
    print(f"Wrote step {snapshot.step} to {options.out}. Its README.md shows how to load it.")
    print(f"Defenses: {snapshot.spec.describe_defenses()}")
    if not snapshot.step:
        print("Step 0 is the policy before any update.")
    if snapshot.policy.quantize and not options.merge:
        print("The adapter needs its base loaded in nf4. For a model that needs no such setting, add --merge.")
