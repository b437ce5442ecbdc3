"""`python -m diskreplay_cli` is the `diskreplay` command."""

from .main import main

main()
