"""The files of snapshots: their manifests, the local copies, and the snapshot store."""
