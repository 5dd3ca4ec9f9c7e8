"""The CPU target: LLVM for code, and a generated runner for threads."""
