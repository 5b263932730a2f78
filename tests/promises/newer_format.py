"""Makes stored records look as if a later release had written them."""

import json

NEWER = 99
REFUSAL = rf"has format {NEWER}, and this \w+ reads up to \d+: upgrade Rewarm$"


def raise_format(text):
    return json.dumps(json.loads(text) | {"format": NEWER, "new_field": 1})


def raise_format_of_files(folder, pattern):
    """Rewrite the matching files, and return a function that says whether they are unchanged."""
    written = {path: raise_format(path.read_text()) for path in folder.glob(pattern)}
    assert written, f"{folder} has no {pattern}"
    for path, text in written.items():
        path.write_text(text)
    return lambda: all(path.read_text() == text for path, text in written.items())
