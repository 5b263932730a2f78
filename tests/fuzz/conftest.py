"""Adds a profile for long runs on new examples: pytest tests/fuzz --hypothesis-profile thorough"""

import hypothesis

hypothesis.settings.register_profile(
    "thorough", max_examples=3000, derandomize=False, deadline=None, database=None
)
