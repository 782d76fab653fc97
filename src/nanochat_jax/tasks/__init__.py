"""Tasks for SFT, RL and evaluation: conversations, with a way to check a reply."""
