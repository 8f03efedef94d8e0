"""Parses data files into tables and rows."""
