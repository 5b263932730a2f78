"""Parsing and formatting of plain values: ids, addresses, units and times."""
