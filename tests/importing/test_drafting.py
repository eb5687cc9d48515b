import os
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import halograph as hg


def shop():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, 300), "D")
    customers = {
        "id": range(1, 51),
        "born": pd.date_range("1970-01-01", periods=50, freq="200D"),
        "signed_up": pd.date_range("2022-01-01", periods=50),
        "last_seen": pd.date_range("2021-01-01", periods=50),
        "referred_by": [None, *rng.integers(1, 20, 49)],
        "order_count": rng.integers(1, 9, 50),
    }
    orders = {
        "OrderID": range(1, 301),
        "customer_id": rng.integers(1, 51, 300),
        "status_id": rng.integers(1, 4, 300),
        "shipped": days + pd.Timedelta(days=2),
        "placed": days,
    }
    skus = [f"A-{n}" for n in range(30)]
    return {
        "customers": pd.DataFrame(customers),
        "orders": pd.DataFrame(orders),
        "categories": pd.DataFrame({"category_id": range(5), "name": list("vwxyz")}),
        "products": pd.DataFrame({"sku": skus, "category": rng.integers(0, 5, 30)}),
        "lines": pd.DataFrame(
            {"order_id": rng.integers(1, 301, 500), "item": rng.choice(skus, 500), "count": 2}
        ),
        "follows": pd.DataFrame(
            rng.integers(1, 51, (80, 2)), columns=["from_customer", "to_customer"]
        ),
        "visits": pd.DataFrame({"customer_id": [1, 2, 2, 99], "page_id": [7, 7, 8, 8]}),
        "churn_labels": pd.DataFrame({"customer_id": range(1, 51), "churned": [0, 1] * 25}),
    }


SAVERS = {
    "csv": lambda frame, path: frame.to_csv(f"{path}.csv", index=False),
    "excel": lambda frame, path: frame.to_csv(
        f"{path}.csv", sep=";", encoding="utf-8-sig", date_format="%d.%m.%Y", decimal=","
    ),
    "parquet": lambda frame, path: frame.to_parquet(f"{path}.parquet"),
}


def drafted(halograph, folder):
    text = halograph("schema", folder).out
    doubts = " ".join(line for line in text.splitlines() if line.startswith("#"))
    return tomllib.loads(text), doubts


@pytest.mark.parametrize("saver", SAVERS)
def test_a_draft_finds_ids_keys_and_times(halograph, tmp_path, saver):
    for name, frame in shop().items():
        SAVERS[saver](frame, tmp_path / name)
    (tmp_path / "README.txt").write_text("Our export.")
    schema, doubts = drafted(halograph, tmp_path)
    roles = {
        name: tuple(section.get(role) for role in ("id", "time", "keys"))
        for name, section in schema["nodes"].items()
    }
    assert roles == {
        "categories": ("category_id", None, None),
        "customers": ("id", "signed_up", {"referred_by": "customers"}),
        "lines": (False, None, {"order_id": "orders", "item": "products"}),
        "orders": ("OrderID", "placed", {"customer_id": "customers"}),
        "products": ("sku", None, {"category": "categories"}),
        "page": (None, None, None),
    }
    ends = {name: (edges["from"], edges["to"]) for name, edges in schema["edges"].items()}
    assert ends == {"follows": ("customers", "customers"), "visits": ("customers", "page")}
    assert schema["edges"]["visits"]["unknown_nodes"] == "drop"
    for said in (
        "'status_id'",
        "than 'shipped'",
        "33.3%",
        "--on customers --label churned",
        "'sku'",
    ):
        assert said in doubts


def test_numbered_files_are_one_table_and_names_stay_text(halograph, tmp_path):
    orders = shop()["orders"].rename(columns={"placed": 'pla"ced\\\n[x]'}).drop(columns="shipped")
    orders[:100].to_parquet(tmp_path / "my.orders_2023.parquet")
    orders[100:].to_parquet(tmp_path / "my.orders_2024.parquet")
    (tmp_path / "broken.parquet").write_text("PAR1")
    assert (
        "4 lines to check" in halograph("schema", tmp_path, "--out", tmp_path / "schema.toml").out
    )
    text = (tmp_path / "schema.toml").read_text()
    (section,) = tomllib.loads(text)["nodes"].values()
    assert section == {"file": "my.orders_*.parquet", "id": "OrderID", "time": 'pla"ced\\\n[x]'}
    assert "broken.parquet" in text
    again = halograph("schema", tmp_path, "--out", tmp_path / "schema.toml", fails=True)
    assert "may hold your edits" in again


def test_a_folder_without_tables_is_refused(halograph, tmp_path):
    assert "has no tables" in halograph("schema", tmp_path, fails=True)
    assert "does not exist" in halograph("schema", tmp_path / "no", fails=True)


@pytest.mark.skipif("HALOGRAPH_TEST_DATA" not in os.environ, reason="needs HALOGRAPH_TEST_DATA")
def test_the_draft_of_rel_f1_has_its_keys_and_times(halograph):
    schema, _ = drafted(halograph, Path(os.environ["HALOGRAPH_TEST_DATA"], "rel-f1"))
    race, driver = {"raceId": "races"}, {"driverId": "drivers"}
    team = {"constructorId": "constructors"}
    assert {name: section.get("keys") for name, section in schema["nodes"].items()} == {
        **dict.fromkeys(["circuits", "constructors", "drivers"]),
        "races": {"circuitId": "circuits"},
        "results": race | driver | team,
        "qualifying": race | driver | team,
        "standings": race | driver,
        "constructor_results": race | team,
        "constructor_standings": race | team,
    }
    for section in schema["nodes"].values():
        assert section["id"] == pd.read_parquet(section["file"]).columns[0]
        assert section.get("time") == ("date" if "keys" in section else None)


def saved(folder, **tables):
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(folder / f"{name}.csv", index=False)
    return folder


def imported(halograph, folder):
    halograph("schema", folder, "--out", folder / "schema.toml")
    halograph("import", folder, "--out", folder / "store")
    return hg.open(folder / "store")._store


def test_a_bank_s_draft_has_its_parties_and_keeps_labels_out(halograph, tmp_path):
    rng, txn = np.random.default_rng(0), np.arange(1, 301)
    payer, payee, branch = rng.integers(1, 41, (3, 300))
    days, fraud = pd.date_range("2023-01-01", periods=300), rng.integers(2, size=300)
    saved(
        tmp_path,
        accounts={"id": range(1, 41), "age": 30},
        transactions={"txn_id": txn, "payer": payer, "payee": payee, "via": branch, "at": days}
        | {"is_fraud": fraud},
        chargebacks={"txn_id": txn[:50], "filed": days[:50]},
        flags={"txn_id": txn, "is_fraud": fraud},
        train={"account_id": range(1, 41), "y": fraud[:40]},
        tickets={"account_id": payer, "opened": [None, *days[1:]], "level": 1},
        logins={"account_id": payer, "updated_at": days},
        sheet={"day": range(45_000, 45_010)},
    )
    schema, doubts = drafted(halograph, tmp_path)
    roles = {
        name: tuple(section.get(role) for role in ("id", "time", "keys", "label"))
        for name, section in schema["nodes"].items()
    }
    assert roles == {
        "accounts": ("id", None, None, None),
        "transactions": ("txn_id", "at", {"payer": "accounts", "payee": "accounts"}, "is_fraud"),
        "chargebacks": (False, "filed", {"txn_id": "transactions"}, None),
        "tickets": (False, "opened", {"account_id": "accounts"}, None),
        "logins": (False, "updated_at", {"account_id": "accounts"}, None),
        "sheet": (False, None, None, None),
    }
    for said in ("if 'via' names", "gaps in 'opened'", "--label y", "day numbers", "no key joins"):
        assert said in doubts


def test_unix_times_and_date_keys_import_as_dates(halograph, tmp_path):
    seconds = 1_700_000_000 + np.arange(4)
    saved(
        tmp_path,
        users={"id": [1, 2], "joined": "2020-01-31"},
        clicks={"user_id": 1, "ts": seconds * 1000},
        reviews={"user_id": 2, "unixReviewTime": seconds},
        sales={"user_id": 2, "date_key": [20240131, 20240131]},
    )
    dates = [pd.Timestamp(day).value // 10**9 for day in ("2020-01-31", "2024-01-31")]
    times = imported(halograph, tmp_path).nodes("time")
    assert sorted(times / 10**6) == sorted([*seconds, *dates] * 2)


def test_keys_never_name_the_row_numbers_of_a_table_whose_ids_repeat(halograph, tmp_path):
    ids = {"customer_id": [2, 1, 1], "size": [3, 4, 5]}
    schema, doubts = drafted(halograph, saved(tmp_path, customer=ids, order=ids))
    assert schema["nodes"]["order"]["keys"] == {"customer_id": "customer_ids"}
    assert "its values repeat" in doubts


def test_lists_of_labels_are_a_label(halograph, tmp_path):
    pd.DataFrame({"id": [1, 2], "labels": [[0, 2], [1]]}).to_parquet(tmp_path / "movies.parquet")
    assert drafted(halograph, tmp_path)[0]["nodes"]["movies"]["label"] == "labels"
