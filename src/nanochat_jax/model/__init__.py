"""The model: its architecture, its loss, and the kernels that compute them. Start at gpt.py."""
