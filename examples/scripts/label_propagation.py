"""Labels that spread along the edges, alone and to correct a model that sees no edges."""

import torch
import torch.nn.functional as F
from citations import citations
from torch_geometric.nn import MLP, CorrectAndSmooth, LabelPropagation

import halograph as hg

data = citations()
data = hg.distribute(data)
train, test = data.train_mask, data.test_mask


def report(name, out):
    accuracy = int((out.argmax(-1) == data.y)[test].sum()) / int(test.sum())
    print(f"{name}: accuracy {accuracy:.3f}, confidence {out.max(-1).values.mean():.4f}")


report("labels alone", LabelPropagation(3, alpha=0.9)(data.y, data.edge_index, mask=train))

model = MLP([data.num_features, 16, 3])
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(10):
    optimizer.zero_grad()
    F.cross_entropy(model(data.x[train]), data.y[train]).backward()
    optimizer.step()

with torch.no_grad():
    probabilities = model.eval()(data.x).softmax(dim=-1)
report("features alone", probabilities)
both = CorrectAndSmooth(5, 0.8, 5, 0.8)
corrected = both.correct(probabilities, data.y[train], train, data.edge_index)
report("both", both.smooth(corrected, data.y[train], train, data.edge_index))
