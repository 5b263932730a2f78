"""The life of each sandbox, from its launch to its teardown."""
