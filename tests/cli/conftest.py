import sys

import pytest

from halograph.cli.main import main


@pytest.fixture
def halograph(monkeypatch, capsys):
    """Run a command in this process. Returns its output, or the message that it exits with."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.

    def halograph(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["halograph", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        assert bool(ending.value.code) == fails, ending.value.code
        return ending.value.code if fails else capsys.readouterr()

    return halograph
