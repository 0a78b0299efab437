"""What runs on the nodes. No Prefect here."""
