"""The SDK: sandboxes as objects. Its logic is written once, as coroutines; see `backends`."""
