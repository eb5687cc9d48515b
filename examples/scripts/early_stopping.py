"""Training until scikit-learn's score stops rising, and going back to the best weights."""

import argparse

import torch
from citations import citations
from sklearn.metrics import classification_report, f1_score
from torch_geometric.nn import GIN

import halograph as hg

parser = argparse.ArgumentParser()
parser.add_argument("--dropout", type=float, default=0.2)
args = parser.parse_args()

data = citations()
data = hg.distribute(data)
model = GIN(data.num_features, 16, 2, 3, dropout=args.dropout, norm="batch_norm", jk="cat")
model = hg.parallelize(model)
criterion = torch.nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=1)


@torch.no_grad()
def labels_and_predictions(mask):
    out = model.eval()(data.x, data.edge_index)
    return data.y[mask].cpu(), out[mask].argmax(dim=1).cpu().numpy()


best, waited = 0, 0
for epoch in range(30):
    optimizer.zero_grad()
    out = model.train()(data.x, data.edge_index)
    loss = criterion(out[data.train_mask], data.y[data.train_mask])
    loss.backward()
    optimizer.step()
    score = f1_score(*labels_and_predictions(data.val_mask), average="macro")
    scheduler.step(score)
    print(f"epoch {epoch}, loss {loss:.4f}, macro F1 {score:.4f}")
    if score > best:
        best, waited = score, 0
        torch.save(model.state_dict(), "best.pt")
    elif (waited := waited + 1) == 4:
        break

model.load_state_dict(torch.load("best.pt"))
print(classification_report(*labels_and_predictions(data.test_mask), zero_division=0))
