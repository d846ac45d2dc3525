# Logs the policy's entropy, and warns when it collapses.
trainer:
  callbacks+:
    - class_path: lit_rubric.callbacks.EntropyMonitor
