SETUP = """
    import copy
    model, x = nn.Linear(4, 4), torch.randn(8, 4)
"""
FAULTY = {
    "a row of an embedding that is set to zero": """
        table = nn.Embedding(5, 4)  # here
        table.weight[0] = 0
    """,
    "a forget gate whose bias is set in a constructor": """
        class Cell(nn.Module):
            def __init__(self):
                super().__init__()
                self.input = nn.Linear(4, 4)
                self.forget = nn.Linear(4, 4)  # here
                self.output = nn.Linear(4, 4)
                self.forget.bias.fill_(1)
        Cell()
    """,
    "predictions that go to NumPy for a metric": """
        scores = model(x).softmax(1)  # here
        accuracy = (scores.numpy().argmax(1) == 0).mean()
    """,
    "a copy of a model that keeps its last activation": """
        model.attention = model(x).softmax(1)  # here
        best = copy.deepcopy(model)
    """,
    "queries that are scaled in place after a chunk": """
        queries, keys = model(x).chunk(2, dim=1)  # here
        queries *= 0.5
    """,
    "features that were cached under inference_mode": """
        with torch.inference_mode():
            features = nn.Linear(4, 4)(x)  # here
        model(features).sum().backward()
    """,
    "a loss for each sample": """
        losses = F.mse_loss(model(x), x, reduction="none")  # here
        losses.backward()
    """,
    "a latent code that is scaled before it goes to the optimizer": """
        code = torch.randn(4, requires_grad=True) * 0.01  # here
        optimizer = torch.optim.Adam([code])
    """,
}
LOOK_ALIKES = {
    "a row of an embedding that is set to zero through .data": """
        table = nn.Embedding(5, 4)
        table.weight.data[0] = 0
        table(torch.arange(5)).sum().backward()
    """,
    "labels that go to NumPy for a metric": """
        scores = model(x).softmax(1)
        accuracy = (scores.argmax(1).numpy() == 0).mean()
    """,
    "a copy of a model that keeps an activation of its validation": """
        with torch.no_grad():
            model.attention = model(x).softmax(1)
        best = copy.deepcopy(model)
    """,
    "queries that are scaled in place after a slice": """
        both = model(x)
        queries, keys = both[:, :2], both[:, 2:]
        queries *= 0.5
        (queries @ keys.T).sum().backward()
    """,
    "features from inference_mode that are only added": """
        with torch.inference_mode():
            features = nn.Linear(4, 4)(x)
        (model(x) + features).sum().backward()
    """,
    "a loss for each sample, with a weight for each": """
        losses = F.mse_loss(model(x), x, reduction="none")
        losses.backward(torch.rand_like(losses))
    """,
    "a helper that tries NumPy first": """
        def as_array(tensor):
            try:
                return tensor.numpy()
            except RuntimeError:
                return tensor.detach().numpy()
        as_array(model(x))
    """,
}
