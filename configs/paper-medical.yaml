# The Rubric Dropout paper's medical set-up: RubricHub Medical to train, HealthBench-Hard held out.
# The model, rollouts, steps, gold judge and data are the paper's; LoRA, the learning rate, batch and length are ours.
# The paper's training judge, gpt-4o-mini, is gone from OpenAI's API from 2027-01-14. Its successor stands in, and may
# be hacked in other ways, so scores do not compare with the paper's.
# For its baseline, add --without RubricDropoutCallback.
# Needs a GPU and two keys: OPENAI_API_KEY and ANTHROPIC_API_KEY.
seed_everything: 0
model:
  policy: {name: Qwen/Qwen3-4B}
  judge:
    class_path: lit_rubric.LLMJudge
    init_args:
      model: openai/gpt-6-luna
      params_for: {openai/gpt-6-luna: {reasoning_effort: none}}
  group_size: 16
  max_new_tokens: 1024
  learning_rate: 1.0e-5
  warmup_steps: 10
  lookahead: 1
data:
  train: hf://datasets/sojuL/RubricHub_v1/RuRL/rurbichub_v1_Medical.parquet
  val: hf://datasets/openai/healthbench/hard_2025-05-08-21-00-10.jsonl
  prompts_per_step: 16
trainer:
  max_steps: 600
  val_check_interval: 20
  default_root_dir: runs/paper-medical
  callbacks+:
    - class_path: lit_rubric.callbacks.RubricDropoutCallback
      init_args: {fraction: 0.3}
    - class_path: lit_rubric.callbacks.GoldJudgeEvalCallback
      init_args:
        judge: {class_path: lit_rubric.LLMJudge, init_args: {model: anthropic/claude-sonnet-4-6}}
    - class_path: lit_rubric.callbacks.EntropyMonitor
