"""Lets `python -m asyncdflash_cli` run the command."""

from asyncdflash_cli.main import main

if __name__ == "__main__":
    main()
