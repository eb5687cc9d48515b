"""Two views of the graph, each without some edges, whose predictions are to agree."""

import torch
import torch.nn.functional as F
from citations import citations
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import dropout_edge, mask_feature

import halograph as hg

data = citations()
data = hg.distribute(data)
model = GraphSAGE(data.num_features, 16, num_layers=2, out_channels=3)
model = hg.parallelize(model)


def view():
    x, edge_index = mask_feature(data.x, p=0.2)[0], dropout_edge(data.edge_index, p=0.3)[0]
    return model(x, edge_index).log_softmax(dim=1), edge_index.size(1)


optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(10):
    optimizer.zero_grad()
    (first, edges), (second, _) = view(), view()
    loss = F.nll_loss(first[data.train_mask], data.y[data.train_mask])
    loss += F.kl_div(first, second.detach().exp(), reduction="batchmean")
    loss.backward()
    optimizer.step()
    print(f"{edges} edges, loss {loss:.4f}")

is_right = model(data.x, data.edge_index).argmax(1).eq(data.y)
print(f"accuracy {is_right[data.test_mask].sum().item() / data.test_mask.sum().item():.3f}")
