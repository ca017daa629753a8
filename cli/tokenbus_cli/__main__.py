"""`python -m tokenbus_cli` is the `tokenbus` command."""

from tokenbus_cli.main import main

main()
