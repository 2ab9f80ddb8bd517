"""`python -m aotc` is the `aotc` command."""

from aotc.cli import main

if __name__ == "__main__":
    main(prog_name="aotc")
