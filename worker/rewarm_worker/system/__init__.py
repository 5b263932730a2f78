"""Building blocks over Linux: the shim, cgroups, the disk, and the files that the worker keeps."""
