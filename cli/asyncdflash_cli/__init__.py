"""The `asyncdflash` command. Nothing here imports torch until a command needs it."""
