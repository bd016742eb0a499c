"""GPT-2, assembled from the parts that the registry offers."""
