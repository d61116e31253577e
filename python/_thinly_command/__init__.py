"""Starts the `thinly` command. It stands outside the package, to report a failure to import it."""

import sys


def main() -> None:
    try:
        from thinly import cli
    except ImportError as error:
        sys.exit(str(error) if str(error).startswith("thinly") else f"thinly: {error}")
    cli.main()
