"""What lies on disk: a run's folder, its weights, and Hugging Face's GPT-2."""
