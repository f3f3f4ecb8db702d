"""One rank is enough: DDP raises in each of these."""

SETUP = """
    from torch.nn.parallel import DistributedDataParallel as DDP
    from torch.utils.checkpoint import checkpoint
    def train(model, loss_of=torch.mean):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in torch.randn(6, 8, 4):
            optimizer.zero_grad()
            loss_of(model(x)).backward()
            optimizer.step()
    class Backbone(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
"""
FAULTY = {
    "the classifier of a backbone that only gives features": """
        class Net(Backbone):
            def __init__(self):
                super().__init__()
                self.classifier = nn.Linear(4, 10)  # here
            def forward(self, x):
                return self.head(self.body(x))
        train(DDP(Net()))
    """,
    "an auxiliary output that the loss leaves out": """
        class Net(Backbone):
            def forward(self, x):
                features = self.body(x)
                auxiliary = self.head(features)  # here
                return {"main": features, "auxiliary": auxiliary}
        train(DDP(Net()), lambda outputs: outputs["main"].mean())
    """,
    "a layer that is dropped at random": """
        draws = iter([0.9, 0.7, 0.1, 0.8, 0.6, 0.9])
        class Net(Backbone):
            def forward(self, x):
                x = self.body(x)
                return x if next(draws) < 0.2 else x + self.head(x)  # here
        train(DDP(Net()))
    """,
    "a teacher that runs under no_grad and is not frozen": """
        class Net(Backbone):
            def forward(self, x):
                with torch.no_grad():
                    target = self.head(x)  # here
                return (self.body(x) - target) ** 2
        train(DDP(Net()))
    """,
    "one encoder for two views, in the older mode of checkpoint": """
        class Net(Backbone):
            def forward(self, x):
                views = [checkpoint(self.head, self.body(view), use_reentrant=True) for view in (x, -x)]  # here
                return views[0] * views[1]
        train(DDP(Net()))
    """,
    "a part that is frozen after wrapping": """
        class Net(Backbone):
            def forward(self, x):
                return self.head(self.body(x))
        model = DDP(Net())
        model.module.body.requires_grad_(False)  # here
        train(model)
    """,
}
LOOK_ALIKES = {
    "an auxiliary output that goes into the loss times zero": """
        class Net(Backbone):
            def forward(self, x):
                features = self.body(x)
                return {"main": features, "auxiliary": self.head(features)}
        train(DDP(Net()), lambda outputs: outputs["main"].mean() + 0 * outputs["auxiliary"].sum())
    """,
    "a layer that is dropped at random, which DDP looks for": """
        draws = iter([0.9, 0.7, 0.1, 0.8, 0.6, 0.9])
        class Net(Backbone):
            def forward(self, x):
                x = self.body(x)
                return x if next(draws) < 0.2 else x + self.head(x)
        train(DDP(Net(), find_unused_parameters=True))
    """,
    "a teacher that is frozen before wrapping": """
        class Net(Backbone):
            def forward(self, x):
                with torch.no_grad():
                    target = self.head(x)
                return (self.body(x) - target) ** 2
        net = Net()
        net.head.requires_grad_(False)
        train(DDP(net))
    """,
    "one encoder for two views, in a graph that is declared static": """
        class Net(Backbone):
            def forward(self, x):
                views = [checkpoint(self.head, self.body(view), use_reentrant=True) for view in (x, -x)]
                return views[0] * views[1]
        train(DDP(Net(), static_graph=True))
    """,
    "a part that is frozen between two wrappings": """
        class Net(Backbone):
            def forward(self, x):
                return self.head(self.body(x))
        net = Net()
        train(DDP(net))
        net.body.requires_grad_(False)
        train(DDP(net))
    """,
}
