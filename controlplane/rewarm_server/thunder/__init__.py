"""ThunderService: enrollment tokens for virtual GPUs, and making sure that none leaks."""
