"""A shop's tables, with dates, as CSV files and a schema."""

import numpy as np
import pandas as pd

VALID, TEST, END = 30, 40, 50  # Days.
SCHEMA = """
[nodes.customer]
file = "customers.csv"
id = "customer_id"
time = "joined"

[nodes.item]

[nodes.order]
file = "orders.csv"
id = "order_id"
time = "placed"
label = "refunded"
keys = { customer_id = "customer", item_id = "item" }

[edges.rates]
file = "ratings.csv"
from = "customer"
to = "item"
source = "customer_id"
target = "item_id"
time = "rated"
"""
TIMES = {"customers": "joined", "orders": "placed", "ratings": "rated", "labels": "asked"}


def date(days):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")


BY_TIME = ["--valid-from", date(VALID).date(), "--test-from", date(TEST).date()]


def random_tables(seed, customers=40, rows=240):
    """Each table's dates tie often. A customer who `spends` places dearer orders."""
    random = np.random.default_rng(seed)
    joined, spends = random.integers(END - 5, size=customers) // 2, random.random(customers) < 0.5

    def events(count):
        who = random.integers(customers, size=count)
        return who, [f"c{n}" for n in who], date(random.integers(joined[who], END))

    def items(count):
        return [f"i{n}" for n in random.integers(12, size=count)]

    tables = {}
    tables["customers"] = {
        "customer_id": [f"c{n}" for n in range(customers)],
        "joined": date(joined),
        "region": random.choice(["north", "south", "west"], customers),
        "age": random.normal(40, 10, customers).round(2),
    }
    who, ids, when = events(rows)
    price = (20 + 30 * spends[who] + random.normal(0, 5, rows)).round(2)
    tables["orders"] = {
        "order_id": [f"o{n}" for n in range(rows)],
        "customer_id": ids,
        "item_id": items(rows),
        "placed": when,
        "price": price,
        "paid_by": random.choice(["card", "cash"], rows),
        "refunded": np.where(price + random.normal(0, 10, rows) > 35, "yes", "no"),
    }
    who, ids, when = events(rows // 2)
    tables["ratings"] = {"customer_id": ids, "item_id": items(rows // 2), "rated": when}
    who, ids, when = events(rows)
    tables["labels"] = {"customer_id": ids, "asked": when, "spends": spends[who].astype(int)}
    tables = {name: pd.DataFrame(columns) for name, columns in tables.items()}
    tables["labels"] = tables["labels"].drop_duplicates(["customer_id", "asked"])
    return tables


def with_another_future(tables, day, seed):
    """Rows after the day are dropped, altered and added, with new ids and categories, and are
    shuffled in among the earlier ones."""
    random, changed = np.random.default_rng(seed), {}
    novel = {"customer_id": "new", "order_id": "later", "item_id": "rare"}
    novel |= {"region": "east", "paid_by": "cheque", "refunded": "maybe"}
    for name, table in tables.items():
        is_late = table[TIMES[name]] > date(day)
        late = table[is_late]
        late = late if name == "customers" else late.sample(frac=0.7, random_state=random)
        added = table.sample(30, replace=True, random_state=random).reset_index(drop=True)
        added[TIMES[name]] = date(day + 1 if name == "customers" else day + 1 + added.index % 9)
        for column in added.columns.intersection([*novel]):
            word = novel[column]
            added[column] = [f"{word}{n}" for n in added.index] if "_id" in column else word
        if name != "customers":  # Half of the new rows are of the old customers.
            added.loc[::2, "customer_id"] = random.choice(table["customer_id"].unique(), 15)
        late = pd.concat([late, added])
        for column in late.select_dtypes("float"):
            late[column] = 1000 * random.random(len(late))
        if name == "labels":
            late = late.assign(spends=random.integers(3, size=len(late)))
            late = late.drop_duplicates(["customer_id", "asked"])
        early = table[~is_late]
        places = [*np.sort(random.random(len(early))), *random.random(len(late))]
        changed[name] = pd.concat([early, late]).iloc[np.argsort(places)]
    return changed


def write(tables, folder):
    """Returns the schema's path."""
    folder.mkdir(exist_ok=True)
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    (folder / "schema.toml").write_text(SCHEMA)
    return folder / "schema.toml"
