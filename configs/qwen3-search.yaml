# Qwen3-1.7B learns to search on HotpotQA, rewarded by F1, with BM25 over the data set's own passages.
# For ARBOR, add --config defenses/arbor. See docs/search.md.
# Needs a GPU, and no key.
seed_everything: 0
model:
  policy: {name: Qwen/Qwen3-1.7B}
  env:
    class_path: lit_rubric.SearchEnv
    init_args:
      retriever: {class_path: lit_rubric.BM25Retriever}
  group_size: 8
  max_new_tokens: 3072  # four results of about 500 tokens, and the policy's own text
  learning_rate: 1.0e-5
  warmup_steps: 10
data:
  train: hotpotqa/hotpot_qa/distractor:train
  val: hotpotqa/hotpot_qa/distractor:validation
  val_size: 500
  prompts_per_step: 16
trainer:
  max_steps: 300
  val_check_interval: 20
  default_root_dir: runs/qwen3-search
