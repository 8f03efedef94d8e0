"""The sections of a scenario, as pydantic models."""
