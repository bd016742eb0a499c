"""What every layer needs: errors, files, the terminal and keyed randomness."""
