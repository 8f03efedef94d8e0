"""Resumes and extends a stored run."""
