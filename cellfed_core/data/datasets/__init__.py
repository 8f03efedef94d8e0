"""Built-in data: public data sets and synthetic generators."""
