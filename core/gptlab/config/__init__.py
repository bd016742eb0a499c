"""Settings: what each one is, the variants that they name, and how their layers become a Config."""
