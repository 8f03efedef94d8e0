"""Membership of a run: joining, attaching, leaving and reconnecting."""
