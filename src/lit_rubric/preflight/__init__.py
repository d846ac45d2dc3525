"""What `lit-rubric check` finds out about a run before it starts."""
