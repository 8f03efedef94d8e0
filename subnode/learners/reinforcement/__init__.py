"""Reinforcement learning: trains a policy on episodes of an environment."""
