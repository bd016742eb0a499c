"""An answer as tables, plots and a page, and on W&B."""
