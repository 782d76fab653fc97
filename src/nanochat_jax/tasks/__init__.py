"""Conversations to train on, with a way to check a reply."""
