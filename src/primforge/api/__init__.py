"""Functions, classes, tensors and the caches behind them."""
