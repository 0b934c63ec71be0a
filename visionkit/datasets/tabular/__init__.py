"""Parsing of label tables from any tool: from a file to a `TextTable`, then to paths, labels and splits."""
