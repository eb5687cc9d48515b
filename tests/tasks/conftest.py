import pytest


@pytest.fixture
def train(halograph, run, tmp_path, monkeypatch):
    """The command, on workers that are up already."""
    monkeypatch.chdir(tmp_path)

    def launch(function, job, workers=None, **_):
        return run(function, job, workers=workers or 1)

    monkeypatch.setattr("halograph.tasks.train.launch", launch)
    monkeypatch.setattr("halograph.report.page.write_report", lambda *_: None)

    def train(*arguments, out="run", fails=False):
        result = halograph("train", *arguments, "--out", out, fails=fails)
        return result if fails else result.out

    return train
