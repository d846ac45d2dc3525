# POW3R's reweighting, as a control. It acts from a prompt's second visit, so train for more than one pass.
trainer:
  callbacks+:
    - class_path: lit_rubric.callbacks.Pow3rCallback
