"""Studies: training arms over paired seeds, and judging them. Start reading at study.py."""
