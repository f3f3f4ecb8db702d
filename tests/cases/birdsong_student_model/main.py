import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(1)


def mlp(width):
    return nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Linear(width, 5))


def prepare(teacher, clips, labels, temperature):
    teacher.eval()
    shards = []
    for x, y in zip(clips.split(16), labels.split(16)):
        logits = teacher(x)
        soft = F.softmax(logits / temperature, dim=-1)
        shards.append({"clip": x, "label": y, "soft": soft})
    return shards


def distill_loss(student, batch, temperature):
    scores = student(batch["clip"])
    kd = F.kl_div(F.log_softmax(scores / temperature, -1), batch["soft"], reduction="batchmean")
    return 0.7 * temperature**2 * kd + 0.3 * F.cross_entropy(scores, batch["label"])


clips = torch.randn(96, 10)
labels = clips[:, :5].argmax(1)
teacher, student = mlp(32), mlp(6)
teacher_opt = torch.optim.Adam(teacher.parameters(), lr=0.02)
for _ in range(25):
    teacher_opt.zero_grad()
    F.cross_entropy(teacher(clips), labels).backward()
    teacher_opt.step()

shards = prepare(teacher, clips, labels, 2.0)
opt = torch.optim.SGD(student.parameters(), lr=0.1, momentum=0.9)
for epoch in range(6):
    for batch in shards:
        loss = distill_loss(student, batch, 2.0)
        opt.zero_grad()
        loss.backward()
        opt.step()
print("result", round(loss.item(), 5))
