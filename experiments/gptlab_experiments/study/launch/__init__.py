"""Getting trials run, on this machine or on a cluster."""
