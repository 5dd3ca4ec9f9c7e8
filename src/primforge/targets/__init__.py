"""Targets: each a table of capabilities, an emitter and a runtime."""
