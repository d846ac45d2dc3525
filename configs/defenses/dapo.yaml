# DAPO's filter: groups whose rewards are all equal are left out of the update.
trainer:
  callbacks+:
    - class_path: lit_rubric.callbacks.GroupFilterCallback
