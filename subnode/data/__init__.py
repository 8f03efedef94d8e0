"""A subnode's local rows, their profile and their batch loaders."""
