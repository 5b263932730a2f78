"""The syntax of ids, which is the same for workers, pools, sandboxes and everything else."""

import os
import re

ID_PATTERN = "[A-Za-z0-9][A-Za-z0-9._-]{0,252}"
ID_RULE = 'must be 1 to 253 letters, digits, ".", "_" and "-", starting with a letter or digit'


def is_id(text: str) -> bool:
    return re.fullmatch(ID_PATTERN, text) is not None


def new_id(prefix: str) -> str:
    return f"{prefix[:240]}-{os.urandom(6).hex()}"
