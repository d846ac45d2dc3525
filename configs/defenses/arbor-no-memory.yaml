# ARBOR's ablation: each group is rewarded by the rubrics induced from it, which are then discarded.
trainer:
  callbacks+:
    - class_path: lit_rubric.callbacks.ArborBufferCallback
      init_args:
        llm:
          model: openai/gpt-6-luna
          params_for: {openai/gpt-6-luna: {reasoning_effort: none}}
        mode: no-memory
