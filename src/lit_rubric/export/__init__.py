"""A run's policy as a folder that plain peft or transformers loads."""
