"""The calls made inside a training function. No Ray, no Prefect, torch only if used."""
