"""Thunder Compute's virtual GPUs: minting enrollment tokens, and revoking them."""
