"""`run-exp try` and `run-exp board`: many ideas against one champion, under one error budget."""
