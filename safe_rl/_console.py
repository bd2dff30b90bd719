"""Printing that works whatever the console's encoding is."""

import sys


def show(text: object) -> None:
    """Print to stdout, with an escape for each character that its encoding lacks.

    Verdicts hold characters such as δ and ≥, which a cp1252 or ASCII stdout cannot encode.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
