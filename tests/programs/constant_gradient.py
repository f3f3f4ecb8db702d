SETUP = """
    from torch.autograd import grad
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))
    other = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    def train(loss_of, steps=6):
        for _ in range(steps):
            loss = loss_of(torch.randn(8, 2, requires_grad=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""
FAULTY = {
    "a penalty in a run that is longer than gradsan's memory": """
        def loss_of(x):
            score = net(x).sum()
            (slope,) = grad(score, x, retain_graph=True)  # here
            return score + slope.pow(2).sum()
        train(loss_of, steps=400)
    """,
}
LOOK_ALIKES = {
    "the gradient of a teacher that nothing trains": """
        def loss_of(x):
            (slope,) = grad(other(x).sum(), x)
            return (net(x) - slope).mean()
        train(loss_of)
    """,
    "a derivative that is constant in spite of create_graph": """
        def loss_of(x):
            (slope,) = grad((3 * x + net[2].bias).sum(), x, create_graph=True)
            return net(x).pow(2).mean() + slope.pow(2).mean()
        train(loss_of)
    """,
    "a gradient of the weights as a fresh target in each step": """
        def loss_of(x):
            (target,) = grad(net(x + 1).sum(), net[0].weight)
            (slope,) = grad(net(x).pow(2).sum(), net[0].weight, create_graph=True)
            return (slope - target).pow(2).sum()
        train(loss_of)
    """,
    "the same target, read from .grad": """
        for x in torch.randn(6, 8, 2):
            optimizer.zero_grad()
            net(x + 1).sum().backward()
            target = net[0].weight.grad.clone()
            (slope,) = grad(net(x).pow(2).sum(), net[0].weight, create_graph=True)
            (slope - target).pow(2).sum().backward()
            optimizer.step()
    """,
    "a target that only two steps imitate": """
        (target,) = grad(net(torch.ones(2)).sum(), net[0].weight)
        train(lambda x: (grad(net(x).pow(2).sum(), net[0].weight, create_graph=True)[0] - target).mean(), steps=2)
    """,
    "an adversary whose own loss starts after a warm-up": """
        other_optimizer = torch.optim.SGD(other.parameters(), lr=0.01)
        is_warm = iter([False] * 4 + [True] * 2)
        def loss_of(x):
            other_optimizer.step()
            other_optimizer.zero_grad()
            (slope,) = grad(other(x).sum(), x)
            loss = net(x + 0.1 * slope).pow(2).mean()
            return loss + other(x).mean() if next(is_warm) else loss
        train(loss_of)
        other_optimizer.step()
    """,
    "an adversary that is handed its gradients from grad()": """
        other_optimizer = torch.optim.SGD(other.parameters(), lr=0.01)
        def loss_of(x):
            slope, other[0].weight.grad, other[0].bias.grad = grad(other(x).sum(), [x, *other.parameters()])
            other_optimizer.step()
            other_optimizer.zero_grad()
            return net(x + 0.1 * slope).pow(2).mean()
        train(loss_of)
    """,
}
