"""What saved evaluations say about a run. Nothing here loads a model."""
