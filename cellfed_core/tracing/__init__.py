"""Writes the message trace."""
