"""Each runs on two ranks. `# here` is on the update after which they differ: gradsan does not claim to know why."""

SETUP = """
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel as DDP
    rank = dist.get_rank()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    torch.manual_seed(1 + rank)
    batches = torch.randn(16, 8, 4)
    def backward(model, x):
        loss = F.mse_loss(model(x), x[:, :1])
        loss.backward()
        return loss.detach()
"""
FAULTY = {
    "a scheduler that watches the loss of its own rank": """
        model, scheduler = DDP(net), torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        for x in batches:
            optimizer.zero_grad()
            loss = backward(model, x)
            optimizer.step()  # here
            scheduler.step(loss)
    """,
    "noise on the gradients from the seed of each rank": """
        model = DDP(net)
        for x in batches:
            optimizer.zero_grad()
            backward(model, x)
            for weight in net.parameters():
                weight.grad += 0.01 * torch.randn_like(weight)
            optimizer.step()  # here
    """,
    "momentum that only the first rank resumes": """
        model = DDP(net)
        if rank == 0:
            stored = {index: {"momentum_buffer": torch.ones_like(one)} for index, one in enumerate(net.parameters())}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": stored})
        for x in batches:
            optimizer.zero_grad()
            backward(model, x)
            optimizer.step()  # here
    """,
    "accumulation whose last part is under no_sync too": """
        model = DDP(net)
        for x in batches:
            optimizer.zero_grad()
            backward(model, x[:4])
            with model.no_sync():
                backward(model, x[4:])
            optimizer.step()  # here
    """,
    "gradients that are divided by the count of tokens on each rank": """
        model = DDP(net)
        for x in batches:
            optimizer.zero_grad()
            backward(model, x)
            for weight in net.parameters():
                weight.grad /= (x > 0).sum()
            optimizer.step()  # here
    """,
}
LOOK_ALIKES = {
    "a scheduler that watches the loss of all ranks": """
        model, scheduler = DDP(net), torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        for x in batches:
            optimizer.zero_grad()
            loss = backward(model, x)
            optimizer.step()
            dist.all_reduce(loss)
            scheduler.step(loss)
    """,
    "noise on the gradients from a seed that the ranks share": """
        model, generator = DDP(net), torch.Generator().manual_seed(7)
        for x in batches:
            optimizer.zero_grad()
            backward(model, x)
            for weight in net.parameters():
                weight.grad += 0.01 * torch.randn(weight.shape, generator=generator)
            optimizer.step()
    """,
    "a step on the first rank, which then sends its weights": """
        model = DDP(net)
        for x in batches:
            optimizer.zero_grad()
            backward(model, x)
            if rank == 0:
                optimizer.step()
            for weight in net.parameters():
                dist.broadcast(weight.data, src=0)
    """,
    "accumulation whose first part is under no_sync": """
        model = DDP(net)
        for x in batches:
            optimizer.zero_grad()
            with model.no_sync():
                backward(model, x[:4])
            backward(model, x[4:])
            optimizer.step()
    """,
    "a temperature outside the wrapped model that is reduced by hand": """
        model, temperature = DDP(net), nn.Parameter(torch.ones(()))
        optimizer.add_param_group({"params": [temperature]})
        for x in batches:
            optimizer.zero_grad()
            backward(lambda x: model(x) * temperature, x)
            dist.all_reduce(temperature.grad)
            optimizer.step()
    """,
    "batch norm, whose statistics are those of each rank": """
        net[1] = nn.BatchNorm1d(4, affine=False)
        model = DDP(net, broadcast_buffers=False)
        for x in batches:
            optimizer.zero_grad()
            backward(model, x)
            optimizer.step()
    """,
}
