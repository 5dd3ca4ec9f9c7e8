"""Verbose logs, oneDNN's and ours, as the benchdnn command lines that repeat their work."""
