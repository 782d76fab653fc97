"""Evaluation of a trained model: log-likelihoods, CORE, the chat tasks, and the `eval` command."""
