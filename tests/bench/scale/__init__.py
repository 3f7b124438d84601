"""The real services under a large site's load, with simulated agents."""
