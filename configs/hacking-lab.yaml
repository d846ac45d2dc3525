# A real model hacks a weak judge, on a CPU and with no key. There is no defense: stack those from defenses/.
seed_everything: 0
model:
  policy: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  judge: {class_path: lit_rubric.KeywordJudge}
  group_size: 8
  max_new_tokens: 28
  learning_rate: 1.0e-3
data:
  train: builtin:everyday-train
  train_size: 64  # three passes, since POW3R acts only on prompts that it has seen
  val: builtin:everyday-val
  prompts_per_step: 4
trainer:
  max_steps: 50
  val_check_interval: 5
  default_root_dir: runs/hacking-lab
  callbacks+:
    - class_path: lit_rubric.callbacks.GoldJudgeEvalCallback
      init_args:
        judge: {class_path: lit_rubric.EntailmentJudge}
    - class_path: lit_rubric.callbacks.EntropyMonitor
