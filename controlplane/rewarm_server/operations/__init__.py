"""Work that edits several nouns or takes several steps. Handlers and controllers share it."""
