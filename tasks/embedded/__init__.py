"""The Ray and the Prefect server that a run starts for itself when it is given none."""
