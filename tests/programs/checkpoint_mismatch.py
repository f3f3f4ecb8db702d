SETUP = """
    import random
    from torch.utils.checkpoint import checkpoint
    random.seed(0)
    stem, layer, head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(nn.ModuleList([stem, layer, head]).parameters(), lr=0.05)
    def train(forward):
        for x in torch.randn(6, 8, 4):
            optimizer.zero_grad()
            head(forward(stem(x))).pow(2).mean().backward()
            optimizer.step()
"""
FAULTY = {
    "stochastic depth by Python's random numbers": """
        def block(x):
            return (x if random.random() < 0.5 else x + layer(x).tanh()).sin()  # here
        train(lambda x: checkpoint(block, x, use_reentrant=False))
    """,
    "a cache of keys that grows again": """
        def attend(x, cache):
            cache.append(layer(x))
            keys = torch.cat(cache)  # here
            return (x @ keys.T).softmax(1) @ keys
        train(lambda x: checkpoint(attend, x, [], use_reentrant=False))
    """,
    "a lambda that sees only the last layer of a loop": """
        def forward(x):
            for block in (stem, layer):
                x = checkpoint(lambda x: block(x).tanh(), x, use_reentrant=False)  # here
            return x
        train(forward)
    """,
    "dropout without the state of the generator": """
        block = nn.Sequential(layer, nn.Dropout(0.5), nn.Tanh())
        train(lambda x: checkpoint(block, x, use_reentrant=False, preserve_rng_state=False))  # here
    """,
    "noise from a generator of one's own": """
        generator = torch.Generator().manual_seed(1)
        def block(x):
            return (layer(x) + torch.randn(x.shape, generator=generator)).tanh()
        train(lambda x: checkpoint(block, x, use_reentrant=True))  # here
    """,
    "an adapter that is switched off before backward": """
        adapter = {"scale": 0.0}
        def block(x):
            return (x + adapter["scale"] * layer(x)).tanh()  # here
        def forward(x):
            adapter["scale"] = 1.0
            adapted = checkpoint(block, x, use_reentrant=False)
            adapter["scale"] = 0.0
            return adapted
        train(forward)
    """,
    "the older mode behind a frozen stem": """
        stem.requires_grad_(False)
        train(lambda x: checkpoint(layer, x, use_reentrant=True))  # here
    """,
}
LOOK_ALIKES = {
    "stochastic depth by PyTorch's random numbers": """
        def block(x):
            return (x if torch.rand(()) < 0.5 else x + layer(x).tanh()).sin()
        train(lambda x: checkpoint(block, x, use_reentrant=False))
    """,
    "a log that grows again, and is not read": """
        sizes = []
        def block(x):
            sizes.append(x.detach().norm() * len(sizes))
            return layer(x).tanh()
        train(lambda x: checkpoint(block, x, use_reentrant=False))
    """,
    "a lambda that binds the layer of a loop": """
        def forward(x):
            for block in (stem, layer):
                x = checkpoint(lambda x, block=block: block(x).tanh(), x, use_reentrant=False)
            return x
        train(forward)
    """,
    "batch norm, whose statistics move twice": """
        block = nn.Sequential(layer, nn.BatchNorm1d(4, affine=False), nn.Tanh())
        train(lambda x: checkpoint(block, x, use_reentrant=False))
    """,
    "noise from a generator that is seeded in the region": """
        def block(x, seed):
            return (layer(x) + torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))).tanh()
        train(lambda x: checkpoint(block, x, random.randrange(99), use_reentrant=True))
    """,
    "the older mode behind a frozen stem whose output asks for a gradient": """
        stem.requires_grad_(False)
        stem.register_forward_hook(lambda module, inputs, output: output.requires_grad_())
        train(lambda x: checkpoint(layer, x, use_reentrant=True))
    """,
    "the older mode around a part that is frozen too": """
        stem.requires_grad_(False)
        layer.requires_grad_(False)
        train(lambda x: checkpoint(layer, x, use_reentrant=True))
    """,
}
