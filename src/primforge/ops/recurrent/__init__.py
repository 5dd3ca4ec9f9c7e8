"""rnn and rnn_backward: products over all steps at once, around a loop over time."""
