"""Executes a scenario: preflight checks, the simulator, the process launcher, services and resume."""
