import torch
from torch import nn

torch.manual_seed(1)


class SceneNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU())
        self.heads = nn.ModuleDict({"depth": nn.Conv2d(6, 1, 1), "labels": nn.Conv2d(6, 3, 1)})

    def forward(self, image):
        features = self.trunk(image)
        return {task: head(features) for task, head in self.heads.items()}


criteria = {"depth": nn.L1Loss(), "labels": nn.CrossEntropyLoss()}
weights = {"depth": 0.5, "labels": 1.0}
begins = {"depth": 0, "labels": 15}
net = SceneNet()
opt = torch.optim.Adam(net.parameters(), lr=0.01)
report = {}
for it in range(50):
    image = torch.rand(4, 3, 6, 6)
    truth = {"depth": image.mean(1, keepdim=True), "labels": image.argmax(1)}
    outputs = net(image)
    losses = {t: weights[t] * criteria[t](outputs[t], truth[t]) for t in outputs if it >= begins[t]}
    opt.zero_grad()
    for task, value in losses.items():
        value.backward()
        report[task] = value.item()
    opt.step()
print("result", round(sum(report.values()), 5))
