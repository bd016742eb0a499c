"""The variants that ship with gptlab. Each file here is a whole plugin, found by being here."""
