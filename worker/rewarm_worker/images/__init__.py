"""Root file systems: pulling images, copying folders, and caching both."""
