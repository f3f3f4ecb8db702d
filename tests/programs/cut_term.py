SETUP = """
    encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
    model = nn.Sequential(encoder, head)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    def train(loss_of):
        for x in torch.randn(8, 8, 4):
            optimizer.zero_grad()
            code = encoder(x)
            loss_of(code, F.mse_loss(head(code), x[:, :1])).backward()
            optimizer.step()
"""
FAULTY = {
    "weight decay that is summed over .data": """
        def loss_of(code, error):
            decay = sum(weight.data.pow(2).sum() for weight in model.parameters())  # here
            return error + 0.01 * decay
        train(loss_of)
    """,
    "a smoothness term that is worked out in NumPy": """
        import numpy as np
        def loss_of(code, error):
            roughness = np.abs(np.diff(code.detach().numpy())).mean()  # here
            return error + 0.1 * roughness
        train(loss_of)
    """,
    "terms that are collected with torch.tensor in place of torch.stack": """
        def loss_of(code, error):
            spreads = torch.tensor([(column.std() - 1) ** 2 for column in code.T])  # here
            return error + spreads.mean()
        train(loss_of)
    """,
    "a perceptual loss under no_grad, to keep its network frozen": """
        features = nn.Linear(4, 4)
        def loss_of(code, error):
            with torch.no_grad():
                perceptual = features(code).abs().mean()  # here
            return error + perceptual
        train(loss_of)
    """,
    "terms that are detached for the log, and summed from there": """
        def loss_of(code, error):
            terms = {"error": error}
            terms["sparsity"] = code.abs().mean().detach()  # here
            return sum(terms.values())
        train(loss_of)
    """,
    "a penalty on the state_dict": """
        def loss_of(code, error):
            weights = model.state_dict()  # here
            return error + 0.01 * weights["0.weight"].abs().sum()
        train(loss_of)
    """,
    "a loss that is given a dimension, as for DataParallel": """
        def loss_of(code, error):
            sparsity = code.abs().mean().detach()  # here
            return (error + sparsity).unsqueeze(0)
        train(loss_of)
    """,
}
LOOK_ALIKES = {
    "a pull towards weights that were copied through .data": """
        anchor = encoder.weight.data.clone()
        train(lambda code, error: error + (encoder.weight - anchor).pow(2).sum())
    """,
    "a match that is worked out in NumPy": """
        def loss_of(code, error):
            order = code.detach().numpy()[:, 0].argsort()
            return error + F.mse_loss(code[order, 0], torch.linspace(-1, 1, 8))
        train(loss_of)
    """,
    "weights for the terms that are collected with torch.tensor": """
        def loss_of(code, error):
            terms = [error, code.abs().mean()]
            shares = torch.tensor([term.item() for term in terms]).softmax(0)
            return (shares * torch.stack(terms)).sum()
        train(loss_of)
    """,
    "a target under no_grad": """
        def loss_of(code, error):
            with torch.no_grad():
                target = code.roll(1, 0).tanh()
            return error + (code - target).pow(2).mean()
        train(loss_of)
    """,
    "a surrogate that lends its gradient to the true value": """
        def loss_of(code, error):
            surrogate, true = code.sigmoid().mean(), (code > 0).float().mean()
            return error + surrogate + (true - surrogate).detach()
        train(loss_of)
    """,
    "a sum for the log beside the sum that trains": """
        shown = []
        def loss_of(code, error):
            sparsity = code.abs().mean()
            shown.append((error + sparsity.item()).item())
            return error + sparsity
        train(loss_of)
    """,
    "a maximum that is taken out and added back for stability": """
        def loss_of(code, error):
            top = code.max().detach()
            return error + (code - top).exp().sum().log() + top
        train(loss_of)
    """,
    "a constant that is divided by a sum with a detached part": """
        train(lambda code, error: torch.ones(()) / (error + code.abs().mean().detach()))
    """,
    "a fixed offset beside a number for the log": """
        def loss_of(code, error):
            print(code.abs().mean().item())
            return error + 0.5
        train(loss_of)
    """,
    "a changing offset beside predictions that go to NumPy": """
        offsets = (0.9**step for step in range(1, 99))
        def loss_of(code, error):
            print(code.argmax(1).numpy())
            return error + next(offsets)
        train(loss_of)
    """,
    "a term that has had its own backward, and is added for the log": """
        def loss_of(code, error):
            decay = encoder.weight.pow(2).sum()
            decay.backward()
            return error + decay.detach()
        train(loss_of)
    """,
    "a detached term in a score whose gradient is only looked at": """
        def loss_of(code, error):
            score = error + encoder.weight.pow(2).sum().detach()
            print(torch.autograd.grad(score, code, retain_graph=True))
            return error
        train(loss_of)
    """,
}
