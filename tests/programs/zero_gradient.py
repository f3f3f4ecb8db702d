SETUP = """
    layer, head = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*layer.parameters(), *head.parameters()], lr=0.05)
    def train(features_of):
        for x in torch.randn(8, 8, 4):
            optimizer.zero_grad()
            F.mse_loss(head(features_of(x)), x[:, :1]).backward()
            optimizer.step()
"""
FAULTY = {
    "binary weights": """
        def features_of(x):
            return F.linear(x, layer.weight.sign(), layer.bias)  # here
        train(features_of)
    """,
    "an image that is brought to eight bits": """
        def features_of(x):
            image = layer(x).sigmoid()
            return (image * 255).floor() / 255  # here
        train(features_of)
    """,
    "attention that is normalized over the wrong axis": """
        def features_of(x):
            scores = layer(x).sum(1, keepdim=True)
            return x * scores.softmax(dim=-1)  # here
        train(features_of)
    """,
    "a router that normalizes the weight of its one expert": """
        def features_of(x):
            best, expert = layer(x).topk(1)
            return x * F.softmax(best, dim=1)  # here
        train(features_of)
    """,
    "durations in whole frames": """
        def features_of(x):
            return torch.div(layer(x).exp(), 0.25, rounding_mode="floor")  # here
        train(features_of)
    """,
    "a straight-through estimator with its detach on the wrong side": """
        def features_of(x):
            code = layer(x)
            return code.detach() + (code.round() - code.detach())  # here
        train(features_of)
    """,
    "a mask from a threshold": """
        def features_of(x):
            keep = (layer(x).sigmoid() > 0.5).float()  # here
            return x * keep
        train(features_of)
    """,
}
LOOK_ALIKES = {
    "binary weights with a scale that comes from the same weights": """
        train(lambda x: F.linear(x, layer.weight.sign() * layer.weight.abs().mean(), layer.bias))
    """,
    "the fraction that floor leaves, for interpolation": """
        def features_of(x):
            position = layer(x)
            return position - position.floor()
        train(features_of)
    """,
    "attention over a batch that at first has one element": """
        lengths = iter([1, 1, 1, 8, 8, 8, 8, 8])
        def features_of(x):
            tokens = x[: next(lengths)]
            return x + (tokens * layer(tokens).softmax(dim=0)).sum(0)
        train(features_of)
    """,
    "a router that normalizes before it picks its one expert": """
        train(lambda x: x * layer(x).softmax(1).topk(1).values)
    """,
    "inputs that are rounded before the layer": """
        train(lambda x: layer(x.round()))
    """,
    "a hard sample with a soft gradient": """
        train(lambda x: F.gumbel_softmax(layer(x), hard=True))
    """,
    "noise in training and rounding in validation": """
        def features_of(x, training=True):
            code = layer(x)
            return code + torch.rand_like(code) - 0.5 if training else code.round()
        train(features_of)
        for x in torch.randn(8, 8, 4):
            head(features_of(x, training=False)).mean().item()
    """,
    "a codebook that follows a running mean": """
        codebook = nn.Parameter(torch.randn(4, 4))
        optimizer.add_param_group({"params": [codebook]})
        def features_of(x):
            nearest = F.one_hot(torch.cdist(x, codebook).argmin(1), 4).float()
            codebook.data.lerp_(nearest.T @ x, 0.1)
            return layer(nearest)
        train(features_of)
    """,
}
