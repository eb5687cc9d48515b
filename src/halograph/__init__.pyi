from . import optim as optim
from .base.errors import HalographError as HalographError
from .checkpoint.saving import load as load
from .checkpoint.saving import save as save
from .cluster.group import device as device
from .cluster.group import num_workers as num_workers
from .cluster.group import rank as rank
from .cluster.launch import launch as launch
from .embedding.table import ShardedEmbedding as ShardedEmbedding
from .importing.build import build as build
from .models.node_model import NodeModel as NodeModel
from .nn.parallelize import parallelize as parallelize
from .nn.parallelize import unparallelize as unparallelize
from .nn.verify import verify as verify
from .optim.clipping import clip_grad_norm_ as clip_grad_norm_
from .sampling.loaders import LinkNeighborLoader as LinkNeighborLoader
from .sampling.loaders import NeighborLoader as NeighborLoader
from .sharded.reductions import mean as mean
from .sharded.reductions import sum as sum
from .sharded.trace import trace as trace
from .spread.distribute import distribute as distribute
from .spread.matrix import ShardedMatrix as ShardedMatrix
from .spread.shard import Shard as Shard
from .store.graph import Graph as Graph
from .store.graph import open as open

__version__: str
