"""The language model: tokens in, tokens and log-probabilities out."""
