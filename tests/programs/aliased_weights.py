SETUP = """
    import copy, io
    def network():
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    def train(steps=3):
        for x in torch.randn(steps, 8, 4):
            optimizer.zero_grad()
            F.mse_loss(model(x), x[:, :1]).backward()
            optimizer.step()
"""
FAULTY = {
    "a target network that is built from the same layers": """
        target = nn.Sequential(*model.children())
        for episode in range(8):
            train(1)
            for slow, fast in zip(target.parameters(), model.parameters()):
                slow.data.copy_(0.99 * slow.data + fast.data * 0.01)  # here
    """,
    "a shared head behind a frozen encoder": """
        model[0].requires_grad_(False)
        weights = [weight.data for weight in model.parameters()]
        for episode in range(8):
            train(1)
            torch._foreach_lerp_(weights, weights, 0.01)  # here
    """,
    "an average that shrinks a shared frozen encoder": """
        model[0].requires_grad_(False)
        target = nn.Sequential(model[0], nn.Tanh(), copy.deepcopy(model[2]))
        for episode in range(8):
            train(1)
            for slow, fast in zip(target.parameters(), model.parameters()):
                slow.data.mul_(0.9).add_(fast.data, alpha=0.1)  # here
    """,
    "an early stopper that moves its state to the CPU, where it is already": """
        class Stopper:
            def note(self, model):
                self.best = {name: value.cpu() for name, value in model.state_dict().items()}  # here
        stopper = Stopper()
        train()
        stopper.note(model)
        train()
        model.load_state_dict(stopper.best)
    """,
    "folds that should each start from the same weights": """
        initial = model.state_dict()  # here
        for fold in range(3):
            model.load_state_dict(initial)
            train()
    """,
    "an ensemble of snapshots": """
        snapshots = []
        for cycle in range(3):
            train()
            snapshots.append(model.state_dict())  # here
        for snapshot in snapshots:
            network().load_state_dict(snapshot)
    """,
}
LOOK_ALIKES = {
    "weights that are pulled towards their own average": """
        target = copy.deepcopy(model)
        for episode in range(8):
            train(1)
            for slow, fast in zip(target.parameters(), model.parameters()):
                slow.data.copy_(0.99 * slow.data + 0.01 * fast.data)
                fast.data.copy_(0.5 * fast.data + 0.5 * slow.data)
    """,
    "an early stopper that clones each tensor": """
        train()
        best = {name: value.cpu().clone() for name, value in model.state_dict().items()}
        train()
        model.load_state_dict(best)
    """,
    "a state whose entries are replaced by copies": """
        best = model.state_dict()
        for name in best:
            best[name] = best[name].clone()
        train()
        model.load_state_dict(best)
    """,
    "a state that is kept while only another model trains": """
        teacher = network()
        kept = teacher.state_dict()
        train()
        model.load_state_dict(kept)
    """,
    "a state that is kept for its shapes": """
        template = model.state_dict()
        train()
        model.load_state_dict({name: torch.zeros_like(value) for name, value in template.items()})
    """,
    "the frozen part of an old state": """
        model[0].requires_grad_(False)
        start = model.state_dict()
        train()
        network().load_state_dict({name: start[name] for name in ("0.weight", "0.bias")}, strict=False)
    """,
    "a target network that shares a frozen encoder": """
        model[0].requires_grad_(False)
        target = nn.Sequential(model[0], nn.Tanh(), copy.deepcopy(model[2]))
        for episode in range(8):
            train(1)
            for slow, fast in zip(target.parameters(), model.parameters()):
                slow.data.lerp_(fast.data, 0.01)
    """,
}
