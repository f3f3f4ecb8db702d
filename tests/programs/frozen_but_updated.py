SETUP = """
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    model = nn.Sequential(body, nn.Tanh(), head)
    def backward():
        x = torch.randn(8, 4)
        F.mse_loss(model(x), x[:, :1]).backward()
    def train(optimizer, steps=10):
        for step in range(steps):
            optimizer.zero_grad(set_to_none=False)
            backward()
            optimizer.step()
"""
FAULTY = {
    "a second stage that freezes by name": """
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        train(optimizer)
        for name, weight in model.named_parameters():
            weight.requires_grad = name.startswith("2.")  # here
        train(optimizer)
    """,
    "a new optimizer that finds the gradients of pretraining": """
        train(torch.optim.SGD(model.parameters(), lr=0.1))
        body.requires_grad_(False)  # here
        train(torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01))
    """,
    "only the part that trains is cleared": """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        train(optimizer)
        body.requires_grad_(False)  # here
        for step in range(10):
            head.zero_grad()
            backward()
            optimizer.step()
    """,
    "layers that take turns under one optimizer": """
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for trained, resting in [(body, head), (head, body)] * 2:
            trained.requires_grad_(True)
            resting.requires_grad_(False)  # here
            train(optimizer)
    """,
}
LOOK_ALIKES = {
    "a part that is frozen before it ever has a gradient": """
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        body.requires_grad_(False)
        train(optimizer)
    """,
    "a new optimizer without the frozen part": """
        train(torch.optim.AdamW(model.parameters(), lr=0.01))
        body.requires_grad_(False)
        train(torch.optim.AdamW(head.parameters(), lr=0.01))
    """,
    "a new Adam, which has no momentum to spend": """
        train(torch.optim.Adam(model.parameters(), lr=0.01))
        body.requires_grad_(False)
        train(torch.optim.Adam(model.parameters(), lr=0.01))
    """,
    "a frozen group whose rate is set to zero": """
        optimizer = torch.optim.AdamW([{"params": body.parameters()}, {"params": head.parameters()}], lr=0.01)
        train(optimizer)
        body.requires_grad_(False)
        optimizer.param_groups[0]["lr"] = 0.0
        train(optimizer)
    """,
    "RMSprop, whose state only scales the gradient": """
        optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
        train(optimizer)
        body.requires_grad_(False)
        train(optimizer)
    """,
    "players that take turns, each with its own optimizer": """
        optimizers = {part: torch.optim.Adam(part.parameters(), lr=0.01) for part in (body, head)}
        for trained, resting in [(body, head), (head, body)] * 4:
            trained.requires_grad_(True)
            resting.requires_grad_(False)
            train(optimizers[trained], steps=2)
    """,
}
