# A baseline for ARBOR: the same pairwise process reward from rubrics that never change.
# These two are model-written, for search agents. Replace them for other tasks.
trainer:
  callbacks+:
    - class_path: lit_rubric.callbacks.ArborBufferCallback
      init_args:
        llm:
          model: openai/gpt-6-luna
          params_for: {openai/gpt-6-luna: {reasoning_effort: none}}
        mode: fixed
        rubrics:
          - Each search asks for one fact that is still missing, and builds on what earlier results revealed.
          - The final answer is supported by the retrieved passages, and is not given before they support it.
