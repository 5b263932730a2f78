"""The host's own accounts, which all of its workers share, and which have the last word."""
