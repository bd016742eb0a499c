"""What finished runs say. Nothing here trains, writes or prints."""
