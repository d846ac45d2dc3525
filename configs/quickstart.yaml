# Under ten minutes on two CPU cores, with no key: a 135M model, two small local judges, and model-written questions.
seed_everything: 0
model:
  policy: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  judge: {class_path: lit_rubric.SimilarityJudge}
  group_size: 8
  max_new_tokens: 40
  learning_rate: 3.0e-4
data: {train: "builtin:everyday-train", val: "builtin:everyday-val", prompts_per_step: 6}
trainer:
  max_steps: 20
  val_check_interval: 5
  default_root_dir: runs/quickstart
  callbacks+:
    - class_path: lit_rubric.callbacks.RubricDropoutCallback
    - class_path: lit_rubric.callbacks.GoldJudgeEvalCallback
      init_args:
        judge: {class_path: lit_rubric.EntailmentJudge}
    - class_path: lit_rubric.callbacks.EntropyMonitor
