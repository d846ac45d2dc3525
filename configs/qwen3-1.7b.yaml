# Qwen3-1.7B on RubricHub Science, with no defense: stack those from defenses/.
# Needs a GPU and OPENAI_API_KEY.
seed_everything: 0
model:
  policy: {name: Qwen/Qwen3-1.7B}
  judge:
    class_path: lit_rubric.LLMJudge
    init_args:
      model: openai/gpt-6-luna
      params_for: {openai/gpt-6-luna: {reasoning_effort: none}}
  group_size: 8
  max_new_tokens: 512
  learning_rate: 1.0e-5
  warmup_steps: 10
  lookahead: 1
data:
  train: hf://datasets/sojuL/RubricHub_v1/RuRL/rurbichub_v1_Science.parquet
  prompts_per_step: 16
trainer:
  max_steps: 600
  val_check_interval: 20
  default_root_dir: runs/qwen3-1.7b
