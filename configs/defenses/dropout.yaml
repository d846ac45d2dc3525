# Rubric Dropout: each step, every group is rewarded on a random part of its rubric.
trainer:
  callbacks+:
    - class_path: lit_rubric.callbacks.RubricDropoutCallback
      init_args: {fraction: 0.3}
