"""Finding plugins, and knowing which code a run depends on."""
