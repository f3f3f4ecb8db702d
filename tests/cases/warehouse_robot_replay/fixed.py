from collections import deque
import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(1)


class Replay:
    def __init__(self):
        self.items = deque(maxlen=5000)
        self.weights = deque(maxlen=5000)

    def push(self, state, action, reward, after, priority):
        self.items.append((state, action, reward, after, priority))
        self.weights.append(priority.item() + 0.01)

    def sample(self, n):
        picks = torch.multinomial(torch.tensor(list(self.weights)), n).tolist()
        return [torch.stack(column) for column in zip(*(self.items[i][:4] for i in picks))]


q_net = nn.Sequential(nn.Linear(2, 12), nn.ReLU(), nn.Linear(12, 4))
target_net = copy.deepcopy(q_net).requires_grad_(False)
opt = torch.optim.Adam(q_net.parameters(), lr=3e-3)
moves = 0.1 * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
replay = Replay()
state = torch.rand(2)
for tick in range(330):
    q = q_net(state)
    action = q.argmax() if torch.rand(()) > 0.3 else torch.randint(4, ())
    after = (state + moves[action]).clamp(-1, 1)
    reward = -after.norm()
    surprise = (reward + 0.9 * target_net(after).max() - q[action]).abs()
    replay.push(state, action, reward, after, surprise.detach())
    state = after
    if tick >= 16:
        s, a, r, s2 = replay.sample(8)
        loss = F.smooth_l1_loss(q_net(s).gather(1, a[:, None])[:, 0], r + 0.9 * target_net(s2).amax(1))
        opt.zero_grad()
        loss.backward()
        opt.step()
    if tick % 40 == 0:
        target_net.load_state_dict(q_net.state_dict())
print("result", round(loss.item(), 5))
