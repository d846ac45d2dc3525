# ARBOR: a process reward from a memory of rubrics that the run writes for itself. See docs/arbor.md.
trainer:
  callbacks+:
    - class_path: lit_rubric.callbacks.ArborBufferCallback
      init_args:
        llm:
          model: openai/gpt-6-luna
          params_for: {openai/gpt-6-luna: {reasoning_effort: none}}
