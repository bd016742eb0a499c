"""What a model will cost, found without training it."""
