"""The driver for the class microvm, which runs each sandbox in a QEMU of its own."""
