"""A subnode's active model: its activation, fallback and local history."""
