"""Jobs to run and to copy."""
