"""Checks that find, in seconds, the bugs that fake a gain or waste a night."""
