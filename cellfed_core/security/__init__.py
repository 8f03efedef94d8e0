"""Tokens, certificates and invitations."""
