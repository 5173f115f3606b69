"""Entry point for ``python -m jaximpute``, which runs the ``jaximpute`` command."""

from jaximpute.cli import main

if __name__ == "__main__":
    main()
