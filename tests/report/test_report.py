import json
import os
import re
import shutil
import subprocess
from html import escape

import numpy as np
import pytest
from jobs import COMMAND

import halograph as hg
from halograph.report.bottleneck import bottleneck, phases
from halograph.runs.history import Epoch

MARKUP = ["</td><script>document.title='broken'</script>", "<img src=x onerror=alert(1)>", "a&b"]


def epoch(compute, waiting, moved=False):
    spent = {"compute": compute, "transfer": [0, 0], "waiting": waiting}
    return {"busy": compute, "forward": spent, "backward": spent, "moved": moved}


@pytest.mark.parametrize(
    ("last", "named"),
    [
        (epoch([1, 1], [0.1, 0.1], True), "computation"),
        (epoch([1, 2], [1.1, 0.1], True), "worker 1"),
        (epoch([1, 1], [1, 1], True), "communication"),
    ],
)
def test_the_bottleneck_is_that_after_the_last_move(last, named):
    lines = [epoch([9, 1], [0, 8])] * 3 + [last]
    epochs = [Epoch(epoch=1, loss=1, seconds=1, cpu=[], **line) for line in lines]
    assert [len(own) for own in phases(epochs).values()] == [3, 1]
    assert bottleneck(epochs).startswith(f"The bottleneck is {named}")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_the_charts_offline_and_shows_markup_as_text(halograph, machines, tmp_path):
    ids, run = [*MARKUP, *map(str, range(9))], tmp_path / "run"
    graph = hg.build(tmp_path / "store", [[0], [1]], ids=ids, x=np.eye(12), y=MARKUP * 4)
    halograph("train", graph.path, "--epochs", 3, "--out", run)
    (run / "report.html").unlink()
    second = epoch([1, 1], [0, 0]) | {"memory": [1, 2], "sent": [[0, 3], [4, 0]]}
    lines = (run / "metrics.jsonl").read_text().splitlines()
    as_of_two = (json.dumps(json.loads(line) | second) + "\n" for line in lines)
    (run / "metrics.jsonl").write_text("".join(as_of_two))
    assert "bottleneck" in halograph("report", run).out
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += [
        f"--user-data-dir={tmp_path}/browser",
        "--dump-dom",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = [*machines[0], "chromium", *flags, (run / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert len(re.findall(r'id="figure\d" class="js-plotly-plot', page)) == 5
    assert ">worker 1</text>" in page  # In the last chart, which a fault in any other leaves out.
    assert re.search(r'class="hm"[^>]*><image', page)
    assert "<title>gcn: a Halograph run</title>" in page
    assert all(f"<td>{escape(text, quote=False)}</td>" in page for text in MARKUP)


@pytest.mark.long
def test_tensorboard_has_the_losses(store, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    command = [*COMMAND, "train", store, "--epochs", "3", "--tensorboard", "--out", tmp_path]
    subprocess.run(command, check=True, timeout=200)
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    lines = [*map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())]
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in lines])
