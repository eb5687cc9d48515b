"""What is measured: each suite's rows, and who runs them."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Row:
    name: str
    # Neighbouring rows with the same `setup` share their processes and their preparation.
    setup: dict = field(default_factory=dict)  # For the job's constructor.
    case: dict = field(default_factory=dict)  # For the job's `load`.
    optional: bool = False  # Runs only when named in --only.


@dataclass(frozen=True)
class Contender:
    name: str
    job: str  # "module.Class" under `contenders`.
    forms: tuple[str, ...]  # Keys of `inputs.FORMS`.
    options: dict = field(default_factory=dict)  # For the job's constructor.
    launch: dict | None = None  # For `hg.launch`; None runs the job in a plain process.
    baseline: bool = False  # The others' speed-ups are measured against each baseline.
    peer: str | None = None  # A package with an interpreter of its own.
    optional: bool = False  # Runs only when named in --only.
    environment: dict = field(default_factory=dict)
    family: str | None = None  # In each row, a family's fastest member is a baseline too.


@dataclass(frozen=True)
class Suite:
    rows: list[Row]
    contenders: list[Contender]
    graphs: tuple[str, ...] = ("medium",)  # Unless others are named.
    gauged: bool = False  # Whether the machine's rates are measured too, for an epoch's floor.


def _peer(name: str, job: str, forms: tuple[str, ...] = ("csr",), **rest) -> Contender:
    return Contender(name, job, forms, baseline=True, **rest)


GAUGE = Contender("machine", "gauge.Gauge", ())
ONE_WORKER = {"workers": 1}
BOTH_CSR = ("csr", "looped-csr")
INT64 = {"index_dtype": "int64"}
MODELS = [
    Row(model, setup={"model": model, "layers": 3, "width": 128, "dropout": 0.5})
    for model in ("gcn", "sage")
]
GAT = Row("gat", setup=MODELS[0].setup | {"model": "gat", "heads": 4})


def _on_batches(job: str) -> Suite:
    """A turn is 16 batches, or the whole epoch."""
    rows = [
        Row("16-batches", {"batches": 16}),
        Row("all-batches", {"batches": None}, optional=True),
    ]
    peers = [
        _peer(name, f"dgl_batches.{job}", options={"graphbolt": name == "graphbolt"}, peer="dgl")
        for name in ("dgl", "graphbolt")
    ]
    passive = {"OMP_WAIT_POLICY": "PASSIVE"}  # As `halograph train --num-neighbors` sets it.
    ours = Contender(
        "halograph", f"halograph_batches.{job}", ("store",), launch=ONE_WORKER, environment=passive
    )
    return Suite(rows, [ours, *peers])


SUITES = {
    "sampling": _on_batches("Sampling"),
    "sampled-epoch": _on_batches("Sage"),
    "product": Suite(
        [Row(str(width), case={"width": width}) for width in (16, 64, 128, 256)],
        [
            Contender("halograph", "halograph_product.Sharded", ("csr",), launch=ONE_WORKER),
            _peer("embedding-bag", "torch_product.EmbeddingBag"),
            _peer(
                "embedding-bag-int64", "torch_product.EmbeddingBag", options=INT64, optional=True
            ),
            _peer("torch-csr", "torch_product.Csr"),
            _peer("torch-csr-int64", "torch_product.Csr", options=INT64, optional=True),
        ],
        graphs=("small", "medium"),
    ),
    "epoch": Suite(
        [*MODELS, GAT],
        [
            Contender("built-in", "halograph_epoch.BuiltIn", ("store",), launch=ONE_WORKER),
            Contender("user-model", "halograph_epoch.UserModel", ("store",), launch=ONE_WORKER),
            _peer("dgl", "dgl_epoch.Dgl", BOTH_CSR, peer="dgl"),
            _peer("pyg", "pyg_epoch.Pyg", BOTH_CSR, optional=True),
        ],
        graphs=("small", "medium", "dense", "cnr-2000"),
        gauged=True,
    ),
    "table": Suite(
        [Row("adam")],
        [
            Contender("halograph", "table.Sharded", (), launch=ONE_WORKER),
            _peer("torch", "table.Torch", ()),
        ],
    ),
    "import": Suite(
        [Row("parquet")],
        [
            Contender("halograph", "commands.Import", ("parquet",)),
            _peer("dgl", "commands.DglImport", ("parquet",), peer="dgl"),
        ],
    ),
    "first-epoch": Suite(
        MODELS[1:],
        [
            Contender("halograph", "commands.FirstEpoch", ("store",)),
            _peer("dgl", "commands.DglFirstEpoch", peer="dgl"),
        ],
    ),
    "scaling": Suite(
        MODELS,
        [
            Contender(
                name,
                f"halograph_epoch.{job}",
                (form,),
                launch={"workers": workers, "threads": 1},
                baseline=name != "two-workers",
            )
            for name, job, form, workers in (
                ("two-workers", "BuiltIn", "store", 2),
                ("one-worker", "BuiltIn", "store", 1),
                ("two-halves", "Halves", "half", 2),
            )
        ],
    ),
}

WHOLE_TABLE = ["product", "epoch", "sampled-epoch", "table", "import", "first-epoch"]

GPU_SUITES = {
    "product": Suite(
        [Row(str(width), case={"width": width}) for width in (32, 64, 128, 256)],
        [
            SUITES["product"].contenders[0],
            _peer("cusparse-int32", "torch_product.CsrInPlace", family="cusparse"),
            _peer("cusparse-int64", "torch_product.CsrInPlace", options=INT64, family="cusparse"),
        ],
    ),
    "epoch": Suite(
        [*MODELS, GAT],
        [
            *SUITES["epoch"].contenders[:2],
            _peer("pyg-csr", "pyg_epoch.Pyg", BOTH_CSR, family="pyg"),
            _peer("pyg-edge-index", "pyg_epoch.PygEdgeIndex", BOTH_CSR, family="pyg"),
            _peer("pyg-compiled", "pyg_epoch.PygCompiled", BOTH_CSR, family="pyg"),
        ],
    ),
    **{name: SUITES[name] for name in ("scaling", "sampling", "sampled-epoch")},
}


def names(suites: list[Suite]) -> list[str]:
    """What --only may name."""
    parts = [part for suite in suites for part in (*suite.rows, *suite.contenders)]
    return list(dict.fromkeys(part.name for part in parts))


def narrow(suite: Suite, only: set[str]) -> Suite:
    """The named rows and contenders. Where none of a kind is named, the usual ones of that kind."""
    rows = [row for row in suite.rows if row.name in only]
    contenders = [contender for contender in suite.contenders if contender.name in only]
    usual = [contender for contender in suite.contenders if not contender.optional]
    rows = rows or [row for row in suite.rows if not row.optional]
    return replace(suite, rows=rows, contenders=contenders or usual)
