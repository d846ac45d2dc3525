"""One step of GRPO: sample, grade, defend, update. Start reading at module.py."""
