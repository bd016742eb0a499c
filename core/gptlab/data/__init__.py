"""From files to batches: sources, text, split, tokenizer, token store, windows."""
