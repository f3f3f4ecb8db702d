SETUP = """
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    def error(x):
        return F.mse_loss(model(x.to(model[0].weight.dtype)).float(), 3 * x)
    def train(optimizer, loss_of=error, steps=40):
        for x in torch.randn(steps, 8, 4):
            optimizer.zero_grad()
            loss_of(x).backward()
            optimizer.step()  # here
"""
FAULTY = {
    "a temperature that is made in the precision of the model": """
        log_scale = nn.Parameter(torch.tensor(2.66, dtype=torch.bfloat16))
        train(torch.optim.Adam([log_scale, *model.parameters()], lr=1e-3), lambda x: error(x) * log_scale.exp())
    """,
    "a checkpoint in bfloat16 that is loaded with assign": """
        stored = {name: value.bfloat16() for name, value in model.state_dict().items()}
        model.load_state_dict(stored, assign=True)
        train(torch.optim.AdamW(model.parameters(), lr=2e-5))
    """,
    "a soft prompt that is copied from a table in half precision": """
        table = nn.Embedding(9, 4).bfloat16().requires_grad_(False)
        prompt = nn.Parameter(table.weight[:1].clone())
        model.requires_grad_(False)
        train(torch.optim.Adam([prompt], lr=1e-5), lambda x: error(x + prompt))
    """,
    "autocast over weights that were converted as well": """
        model.bfloat16()
        train(torch.optim.Adam(model.parameters(), lr=1e-4), torch.autocast("cpu", torch.bfloat16)(error))
    """,
}
LOOK_ALIKES = {
    "a temperature in float32 beside a frozen model in bfloat16": """
        model.bfloat16().requires_grad_(False)
        log_scale = nn.Parameter(torch.tensor(2.66))
        train(torch.optim.Adam([log_scale, *model.parameters()], lr=1e-4), lambda x: error(x) * log_scale.exp())
    """,
    "a checkpoint in bfloat16 that is copied into float32": """
        model.load_state_dict({name: value.bfloat16() for name, value in model.state_dict().items()})
        train(torch.optim.AdamW(model.parameters(), lr=2e-5))
    """,
    "an offset in bfloat16 that starts at zero, where numbers are dense": """
        offset = nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
        model.requires_grad_(False)
        train(torch.optim.Adam([offset], lr=1e-5), lambda x: error(x + offset))
    """,
    "a table in bfloat16 of which few rows are used": """
        table = nn.Embedding(200, 4).bfloat16()
        model.requires_grad_(False)
        train(torch.optim.Adam(table.parameters(), lr=0.05), lambda x: error(x + table(torch.tensor(3))))
    """,
    "an optimizer that carries what rounding drops": """
        class Compensated(torch.optim.SGD):
            @torch.no_grad()
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    exact = self.state[weight].setdefault("exact", weight.float())
                    weight.copy_(exact.sub_(weight.grad, alpha=self.defaults["lr"]))
        train(Compensated(model.bfloat16().parameters(), lr=1e-4))
    """,
    "a weight in bfloat16 that has arrived": """
        level = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
        train(torch.optim.SGD([level], lr=0.25), lambda x: (level.float() - 2.3).pow(2).sum(), steps=80)
    """,
    "a weight in bfloat16 of which only a few large values stand still": """
        offset = nn.Parameter(torch.tensor([8.0, 0.0, 0.0, 0.0], dtype=torch.bfloat16))
        model.requires_grad_(False)
        train(torch.optim.Adam([offset], lr=1e-3), lambda x: error(x + offset))
    """,
}
