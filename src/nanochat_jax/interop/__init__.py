"""Adapters for other tools. Each imports its tool only when it is used."""
