"""`python -m halograph`."""

from halograph.cli.main import main

if __name__ == "__main__":
    main()
