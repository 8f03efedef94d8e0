"""Conversions of stored files to the current format, one module for each kind of file.

A loader passes what it has read to its `upgrade_` function, which selects the conversions by the stored format version.
Version 1 is that of release 0.1.0, and version 2 that of release 0.2.0.
"""
