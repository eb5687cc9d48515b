"""`python -m halograph`, and the `halograph` command."""

import signal
import sys


def main() -> None:
    try:
        from halograph.cli.main import main as run  # Here, where Ctrl-C gives no traceback.

        run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
