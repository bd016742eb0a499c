"""Writing a run as a folder that transformers loads with no custom code."""
