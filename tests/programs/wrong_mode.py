SETUP = """
    import copy
    def network(middle):
        return nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 1))
    def epoch(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in torch.randn(8, 8, 4):
            optimizer.zero_grad()
            F.mse_loss(model(x), x[:, :1]).backward()
            optimizer.step()
    @torch.no_grad()
    def score(model):
        return model(torch.randn(8, 4)).mean().item()
"""
FAULTY = {
    "batch norm, with train() above the loop of epochs": """
        model = network(nn.BatchNorm1d(4))
        model.train()
        for number in range(3):
            epoch(model)
            model.eval()  # here
            score(model)
    """,
    "a validation that returns before it switches back": """
        def validate(model, best):
            model.eval()  # here
            if score(model) < best:
                return
            model.train()
        model = network(nn.Dropout(0.3))
        for number in range(3):
            epoch(model)
            validate(model, best=9)
    """,
    "a mode that is noted after it was changed": """
        model = network(nn.Dropout(0.3))
        for number in range(3):
            epoch(model)
            model.eval()  # here
            was_training = model.training
            score(model)
            model.train(was_training)
    """,
    "dropout layers in a plain list, which eval() does not reach": """
        class Noisy(nn.Module):
            def __init__(self):
                super().__init__()
                self.drops = [nn.Dropout(0.3)]
            def forward(self, x):
                return self.drops[0](x)  # here
        model = network(Noisy())
        for number in range(3):
            epoch(model.train())
            score(model.eval())
    """,
}
LOOK_ALIKES = {
    "batch norm that is frozen after the first epoch": """
        model = network(nn.BatchNorm1d(4))
        for number in range(3):
            model.train()
            model[1].train(number == 0)
            epoch(model)
            score(model.eval())
    """,
    "a validation that puts the mode back": """
        model = network(nn.Dropout(0.3))
        for number in range(3):
            epoch(model)
            was_training = model.training
            score(model.eval())
            model.train(was_training)
    """,
    "a validation of a copy": """
        model = network(nn.Dropout(0.3))
        for number in range(3):
            epoch(model)
            score(copy.deepcopy(model).eval())
    """,
    "a model left in eval mode whose dropout has a rate of zero": """
        model = network(nn.Dropout(0.0))
        for number in range(3):
            epoch(model)
            score(model.eval())
    """,
    "a trained model in eval mode as the judge of another": """
        judge = network(nn.Dropout(0.3))
        epoch(judge)
        score(judge.eval())
        judge.requires_grad_(False)
        for number in range(2):
            epoch(nn.Sequential(nn.Linear(4, 4), judge))
    """,
    "functional dropout under a test of the mode": """
        class Noisy(nn.Module):
            def forward(self, x):
                return F.dropout(x, 0.3) if self.training else x
        model = network(Noisy())
        for number in range(3):
            epoch(model.train())
            score(model.eval())
    """,
    "the same training function, for an input to the validated model": """
        def fit(weights, inputs):
            optimizer = torch.optim.SGD(weights, lr=0.01)
            for step in range(8):
                model.zero_grad()
                optimizer.zero_grad()
                model(inputs).pow(2).mean().backward()
                optimizer.step()
        model, picture = network(nn.Dropout(0.3)), torch.randn(8, 4)
        for weights in (model.parameters(), [picture]):
            fit(weights, picture)
            score(model.eval())
            picture.requires_grad_()
    """,
}
