"""The protocols that ship with gptlab, one to a file. A released one never changes."""
