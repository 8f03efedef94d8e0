"""Model variants, their alignment, and their encoded deliveries."""
