"""Coverage-guided fuzzing of our own parsers. CONTRIBUTING.md says how to run it."""
