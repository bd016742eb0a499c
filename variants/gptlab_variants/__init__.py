"""The variants that ship with gptlab. Each file here is a whole plugin, and is found automatically.

`trylast` on a file's hook lets another plugin take its variant's name. Every new file has it, so
that a release never breaks a plugin which had the name first.
"""
