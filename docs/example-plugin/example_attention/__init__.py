"""Two attentions for gptlab. Each file also works alone, after --plugin."""
