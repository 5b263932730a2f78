"""What the four programs share: flags, config files, help pages and logs."""
