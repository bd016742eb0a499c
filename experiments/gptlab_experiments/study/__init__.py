"""Training arms over paired seeds, and judging them. Start at study.py."""
