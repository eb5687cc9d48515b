"""How to make and call each class of PyG's `conv`, `models` and `norm`, or why none can."""

import inspect

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Data
from typed import EDGES as RELATIONS
from typed import WIDTHS, random_hetero

NODES, EDGES, WIDTH = 24, 96, 4

EXCUSES = {
    "needs a compiled add-on": "CuGraphGATConv CuGraphRGCNConv CuGraphSAGEConv DynamicEdgeConv "
    "FusedGATConv GravNetConv Node2Vec PANConv SplineConv XConv",
    "finds a molecule's edges by a compiled add-on": "DimeNet DimeNetPlusPlus GNNFF ViSNet",
    "takes batches of events in time, and no graph": "RENet TGNMemory",
    "is a base class with no forward of its own": "MessagePassing",
}


def listed():
    """PyG's classes, by name."""
    modules = (pyg.conv, pyg.models, pyg.norm)
    found = (member for module in modules for _, member in inspect.getmembers(module))
    return {kind.__name__: kind for kind in found if inspect.isclass(kind)}


def graph():
    """It has loops, repeated edges, repeated loops, and isolated nodes in its midst and last."""
    torch.manual_seed(0)
    edge_index = torch.randint(1, NODES - 1, (2, EDGES))
    edge_index[:, :5] = torch.tensor([[3, 3, 7, 2, 2], [3, 3, 7, 9, 9]])
    edge_index[edge_index == 11] = 12
    return Data(
        x=torch.randn(NODES, WIDTH),
        x_0=torch.randn(NODES, WIDTH),
        pos=torch.randn(NODES, 3),
        normal=torch.randn(NODES, 3),
        y=torch.randint(WIDTH, (NODES,)),
        mask=torch.rand(NODES) < 0.5,
        node_type=torch.randint(2, (NODES,)),
        batch=torch.arange(NODES) * 3 // NODES,
        edge_index=edge_index,
        edge_weight=torch.rand(EDGES) + 0.5,
        edge_attr=torch.rand(EDGES, WIDTH),
        edge_type=torch.randint(2, (EDGES,)),
    )


def dense(inputs=WIDTH, outputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh())


def sage():
    return pyg.SAGEConv(WIDTH, WIDTH)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.deviation = sage(), sage()

    def forward(self, x, edge_index):
        return self.mean(x, edge_index), self.deviation(x, edge_index)


class EdgeModel(nn.Linear):
    def forward(self, source, target, edge_attr, u, batch):
        return super().forward(source * target + edge_attr)


class NodeModel(nn.Linear):
    def forward(self, x, edge_index, edge_attr, u, batch):
        means = pyg.global_mean_pool(edge_attr, edge_index[0], len(x))
        return super().forward(x + means + u[batch])


def metapath_options():
    path = [("user", "rates", "item"), ("item", "rev_rates", "user")]
    edges = {key: random_hetero()[key].edge_index for key in path}
    return {"edge_index_dict": edges, "metapath": path, "walk_length": 4, "context_size": 2}


def walks(model, data):
    return model.loss(*model._sample(list(range(8)))), model("user", data["user"].y)


# What a constructor gets for an argument that has no default.
SIZES = {
    **dict.fromkeys(["in_channels", "hidden_channels", "out_channels", "channels"], WIDTH),
    **dict.fromkeys(["edge_dim", "dim", "embedding_dim", "num_classes"], WIDTH),
    **dict.fromkeys(["K", "num_layers", "num_relations", "num_types", "groups", "kernel_size"], 2),
    **dict.fromkeys(["num_node_types", "num_edge_types", "num_timesteps"], 2),
    **dict.fromkeys(["edge_type_emb_dim", "edge_attr_emb_dim"], 3),
    "alpha": 0.3,
    "num_nodes": NODES,
}
PNA = {
    "aggregators": ["mean", "min", "max", "std"],
    "scalers": ["identity", "amplification", "attenuation"],
    "deg": torch.tensor([3, 2, 5, 4, 6]),
}


def case(inputs="x edge_index", options=dict, **constants):
    """`inputs` are names in the graph, or `call(module, data)`. `options()` make submodules."""

    def make(kind):
        given = options() | constants
        parameters = inspect.signature(kind).parameters.values()
        needed = (p.name for p in parameters if p.default is p.empty and p.name in SIZES)
        return kind(**{name: SIZES[name] for name in needed} | given)

    def call(module, data):
        return module(*(getattr(data, name) for name in inputs.split()))

    return make, call if isinstance(inputs, str) else inputs


def alike(names, *arguments, **options):
    return dict.fromkeys(names.split(), case(*arguments, **options))


def signs(data):
    return data.edge_index[:, data.edge_type == 0], data.edge_index[:, data.edge_type == 1]


def alone_and_in_graphs(norm, data):
    return norm(data.x), norm(data.x, data.batch)


def autoencoder(model, data):
    z = model.encode(data.x, data.edge_index)
    return z, model.recon_loss(z, *signs(data))


def variational(model, data):
    model.eval()  # Its noise is drawn row by row, and so is not plain torch's.
    return autoencoder(model, data), model.kl_loss()


def adversarial(call):
    def with_discriminator(model, data):
        return call(model, data), model.reg_loss(data.x)

    return with_discriminator


def infomax(model, data):
    results = model(data.x, data.edge_index)
    return results, model.loss(*results)


def correct_and_smooth(model, data):
    known = (data.y[data.mask], data.mask, data.edge_index)
    return model.smooth(model.correct(data.x.softmax(-1), *known), *known)


def link_transformer(model, data):
    pairs, ranks = torch.randint(NODES, (2, 6)), (torch.rand(NODES, NODES) - 0.5).relu()
    return model.eval()(pairs, data.x, data.edge_index, ranks.to_sparse())


def polynormer(model, data):
    local = model(data.x, data.edge_index, data.batch)
    model._global = True
    return local, model(data.x, data.edge_index, data.batch)


def structural_encoder(model, data):
    targets = {"y": data.x_0[:, :2], "y_graph": torch.zeros(3, 1)}
    return model(Data(data.x, data.edge_index, batch=data.batch, **targets))


def molecule(model, data):
    """It is given its edges, which it would find by a compiled add-on."""
    source, target = data.edge_index
    lengths = ((data.pos[source] - data.pos[target]).square().sum(-1) + 1).sqrt()
    del model.interaction_graph
    model.interaction_graph = lambda *_: (data.edge_index, lengths)
    return model(data.y, data.pos, data.batch)


def on_mesh(conv, data):
    """Each node needs just four neighbours, listed in turn."""
    neighbours = torch.stack([data.edge_index[0], torch.arange(NODES).repeat_interleave(4)])
    return conv(data.x, neighbours)


WEIGHTED, WITH_ATTRIBUTES = "x edge_index edge_weight", "x edge_index edge_attr"

CASES = {
    **alike("AGNNConv AntiSymmetricConv ClusterGCNConv"),
    **alike("FeaStConv GATConv GATv2Conv TransformerConv", heads=2),
    **alike("MFConv ResGatedGraphConv SAGEConv"),
    **alike("APPNP ARMAConv ChebConv GatedGraphConv GCNConv GraphConv LEConv LGConv", WEIGHTED),
    **alike("MixHopConv SGConv SimpleConv SSGConv TAGConv WLConvContinuous", WEIGHTED),
    **alike("GENConv GMMConv PDNConv", WITH_ATTRIBUTES),
    **alike("FastRGCNConv RGATConv RGCNConv", "x edge_index edge_type"),
    **alike("FAConv GCN2Conv", "x x_0 edge_index"),
    "CGConv": case(WITH_ATTRIBUTES, dim=WIDTH, batch_norm=True),
    "DirGNNConv": case(options=lambda: {"conv": sage()}),
    "DNAConv": case(lambda m, d: m(torch.stack([d.x, d.x_0], 1), d.edge_index), heads=2, groups=2),
    "EdgeConv": case(options=lambda: {"nn": dense(2 * WIDTH)}),
    "EGConv": case(aggregators=["symnorm", "max", "std"], num_heads=2),
    "FiLMConv": case("x edge_index edge_type", num_relations=2),
    "GeneralConv": case(
        WITH_ATTRIBUTES, in_edge_channels=WIDTH, attention=True, directed_msg=False
    ),
    "GINConv": case(options=lambda: {"nn": dense()}, train_eps=True),
    "GINEConv": case(WITH_ATTRIBUTES, lambda: {"nn": dense()}),
    "GPSConv": case("x edge_index batch", lambda: {"conv": sage()}),
    "HEATConv": case("x edge_index node_type edge_type edge_attr"),
    "HypergraphConv": case(),
    "MeshCNNConv": case(on_mesh),
    "NNConv": case(WITH_ATTRIBUTES, lambda: {"nn": dense(WIDTH, WIDTH**2)}),
    "PNAConv": case(WITH_ATTRIBUTES, edge_dim=WIDTH, towers=2, **PNA),
    "PointGNNConv": case(
        "x pos edge_index",
        lambda: {"mlp_h": dense(WIDTH, 3), "mlp_f": dense(WIDTH + 3), "mlp_g": dense()},
    ),
    "PointNetConv": case("x pos edge_index", lambda: {"local_nn": dense(WIDTH + 3)}),
    "PointTransformerConv": case("x pos edge_index"),
    "PPFConv": case("x pos normal edge_index", lambda: {"local_nn": dense(WIDTH + 4)}),
    "SignedConv": case(lambda m, d: m(d.x, *signs(d)), first_aggr=True),
    "SuperGATConv": case(lambda m, d: m.eval()(d.x, d.edge_index)),
    "WLConv": case("y edge_index"),
    # Models
    **alike("EdgeCNN GAT GIN GraphSAGE", norm="batch_norm"),
    **alike("ARLinkPredictor PMLP"),
    **alike("RECT_L", WEIGHTED),
    "ARGA": case(adversarial(autoencoder), lambda: {"encoder": sage(), "discriminator": dense()}),
    "ARGVA": case(
        adversarial(variational), lambda: {"encoder": TwoHeads(), "discriminator": dense()}
    ),
    "AttentiveFP": case("x edge_index edge_attr batch"),
    "CorrectAndSmooth": case(
        correct_and_smooth,
        num_correction_layers=2,
        correction_alpha=0.5,
        num_smoothing_layers=2,
        smoothing_alpha=0.5,
    ),
    "DeepGCNLayer": case(
        options=lambda: {"conv": sage(), "norm": nn.BatchNorm1d(WIDTH), "act": nn.ReLU()}
    ),
    "DeepGraphInfomax": case(
        infomax,
        lambda: {"encoder": sage()},
        summary=lambda z, *_: z.mean(0).sigmoid(),
        corruption=lambda x, edge_index: (x[torch.randperm(len(x))], edge_index),
    ),
    "GAE": case(autoencoder, lambda: {"encoder": sage()}),
    "GCN": case(WEIGHTED, jk="cat"),
    "GPSE": case(
        structural_encoder,
        dim_in=WIDTH,
        dim_inner=8,
        layers_mp=2,
        num_node_targets=2,
        num_graph_targets=1,
        dropout=0.0,
        virtual_node=False,
    ),
    "GPSENodeEncoder": case(
        "x x_0", dim_emb=8, dim_pe_in=WIDTH, dim_pe_out=4, dropout_be=0.0, dropout_ae=0.0
    ),
    "GraphUNet": case(depth=2),
    "GroupAddRev": case(
        lambda m, d: m(m(d.x * 1, d.edge_index), d.edge_index),
        lambda: {"conv": pyg.DeepGCNLayer(pyg.GENConv(2, 2, norm=None), nn.BatchNorm1d(2))},
        num_groups=2,
    ),
    "InnerProductDecoder": case(),
    "JumpingKnowledge": case(lambda m, d: m([d.x, d.x_0]), mode="lstm", channels=4, num_layers=2),
    "LabelPropagation": case("y edge_index mask"),
    "LightGCN": case(lambda m, d: m(d.edge_index, edge_weight=d.edge_weight)),
    "LINKX": case(WEIGHTED, num_edge_layers=2),
    "LPFormer": case(link_transformer),
    "MaskLabel": case(lambda m, d: m(d.x, d.y, d.mask)),
    "MetaLayer": case(
        lambda m, d: m(d.x, d.edge_index, d.edge_attr, torch.randn(3, WIDTH), d.batch),
        lambda: {"edge_model": EdgeModel(WIDTH, WIDTH), "node_model": NodeModel(WIDTH, WIDTH)},
    ),
    "MLP": case("x", channel_list=[WIDTH, 8, 2]),
    "NeuralFingerprint": case("x edge_index batch"),
    "PNA": case(**PNA),
    "Polynormer": case(polynormer, local_layers=2, in_dropout=0.0, dropout=0.0, global_dropout=0.0),
    "SchNet": case(molecule, hidden_channels=4, num_filters=4, num_interactions=2, num_gaussians=4),
    "SGFormer": case("x edge_index batch", trans_dropout=0.0, gnn_dropout=0.0),
    "SignedGCN": case(lambda m, d: m(d.x, *signs(d))),
    "VGAE": case(variational, lambda: {"encoder": TwoHeads()}),
    # Norms
    **alike("BatchNorm DiffGroupNorm", "x"),
    **alike("GraphNorm GraphSizeNorm LayerNorm MeanSubtractionNorm PairNorm", alone_and_in_graphs),
    **alike("HeteroBatchNorm HeteroLayerNorm", "x node_type"),
    "InstanceNorm": case(alone_and_in_graphs, affine=True, track_running_stats=True),
    "MessageNorm": case("x x_0", learn_scale=True),
}

# These run on `typed.random_hetero`.
METADATA, TYPED = (list(WIDTHS), list(RELATIONS)), "x_dict edge_index_dict"
TYPED_CASES = {
    **alike("HANConv HGTConv", TYPED, in_channels=WIDTHS, metadata=METADATA, heads=2),
    "HeteroConv": case(
        TYPED,
        lambda: {"convs": {k: pyg.SAGEConv((WIDTHS[k[0]], WIDTHS[k[2]]), 4) for k in RELATIONS}},
    ),
    "HeteroJumpingKnowledge": case(
        lambda m, d: m({name: [x[:, :2], x[:, 1:3]] for name, x in d.x_dict.items()}),
        types=list(WIDTHS),
        mode="lstm",
        channels=2,
        num_layers=2,
    ),
    "MetaPath2Vec": case(walks, metapath_options),
}
