"""Serves predictions over HTTP, in the Open Inference Protocol."""
