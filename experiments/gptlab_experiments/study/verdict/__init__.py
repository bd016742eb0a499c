"""Statistics and verdicts from finished runs. Nothing here trains, writes or prints."""
