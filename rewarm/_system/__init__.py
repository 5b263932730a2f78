"""Access to the local machine: files, locks, processes and downloads."""
