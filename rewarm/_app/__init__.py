"""What the four programs share: flags, settings, exit statuses and logs."""
