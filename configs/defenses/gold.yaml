# A stronger judge grades the held-out responses too, and raises the alarm on hacking. Needs ANTHROPIC_API_KEY.
trainer:
  callbacks+:
    - class_path: lit_rubric.callbacks.GoldJudgeEvalCallback
      init_args:
        judge: {class_path: lit_rubric.LLMJudge, init_args: {model: anthropic/claude-sonnet-4-6}}
