"""Training a two-layer network whose hidden units are divided among the ranks. It needs PyTorch.

mpirun -n 4 python examples/08_tensor_parallel_training.py
"""

import torch

import distgemm as dg
import distgemm.torch

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
x, target = torch.randn(64, 16), torch.randn(64, 4)
wholes = torch.randn(16, 50) / 4, torch.zeros(50), torch.randn(50, 4) / 7


def train(parameters, network):
    optimizer, losses = torch.optim.SGD(parameters, lr=0.2), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = (network() - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


W1, bias, W2 = (dg.distribute(whole, dg.Sharded(axis)) for whole, axis in zip(wholes, (1, 0, 0)))


def on_all_ranks():
    hidden = distgemm.torch.matmul(x, W1, bias=bias, options=dg.MatmulOptions(epilog="relu_bias"))
    return distgemm.torch.matmul(hidden, W2, out_layout=dg.Replicated()).local


losses = train([each.local.requires_grad_() for each in (W1, bias, W2)], on_all_ranks)

# The same training on one process gives the same losses.
w1, b, w2 = (whole.requires_grad_() for whole in wholes)
assert torch.allclose(losses, train([w1, b, w2], lambda: (x @ w1 + b).relu() @ w2), rtol=1e-10)
assert losses[-1] < 0.7 * losses[0]
if 0 in W1.indices(1):
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}; rank 0 has {len(bias.local)} of 50 hidden units")
