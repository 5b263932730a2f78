"""The driver for the class gvisor, which runs sandboxes with runsc."""
