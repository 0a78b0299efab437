"""What is made from stored runs: `fetching` their files, `forks` of them, and a `comparison`."""
