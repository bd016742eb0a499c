"""The named experiments. Each file sets `experiment`, as a file of your own would."""
