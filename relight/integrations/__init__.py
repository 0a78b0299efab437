"""Adapters for code that people already have. Each is imported only when used."""
