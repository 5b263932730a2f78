"""Callers, their tokens, and the system partition that stores the tokens."""
