"""Remember: all that must outlast a process, kept through fsspec."""
