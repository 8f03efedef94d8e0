"""Column semantics: features, categories and coordinates."""
