"""Work that spans several kinds of record or several steps, for handlers and controllers."""
