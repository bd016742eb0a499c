"""Studies: plan the runs, execute them, and say what they show."""
