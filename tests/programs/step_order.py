SETUP = """
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    model = nn.Sequential(body, nn.Tanh(), head)
    batches = torch.randn(40, 8, 4)
    def loss_of(x):
        return F.mse_loss(model(x), x[:, :1])
    def descent(part):
        return torch.optim.SGD(part.parameters(), lr=0.01)
"""
FAULTY = {
    "zero_grad without its parentheses": """
        optimizer = descent(model)
        for x in batches:
            optimizer.zero_grad
            loss_of(x).backward()
            optimizer.step()  # here
    """,
    "backward without its parentheses": """
        optimizer = descent(model)
        for x in batches:
            optimizer.zero_grad()
            loss_of(x).backward
            optimizer.step()  # here
    """,
    "a step of the scheduler in place of the optimizer's": """
        optimizer = descent(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
        for x in batches:
            optimizer.zero_grad()
            loss_of(x).backward()  # here
            scheduler.step()
    """,
    "accumulation that was added to a loop that clears at its top": """
        optimizer = descent(model)
        for number, x in enumerate(batches, 1):
            optimizer.zero_grad()  # here
            (loss_of(x) / 4).backward()
            if number % 4 == 0:
                optimizer.step()
    """,
    "a critic that steps with the actor's gradient in it": """
        actor, critic = descent(body), descent(head)
        for x in batches:
            F.mse_loss(head(x), x[:, :1]).backward()
            critic.step()  # here
            critic.zero_grad()
            (-head(body(x)).mean()).backward()
            actor.step()
            actor.zero_grad()
    """,
    "a learned weight of the loss that model.zero_grad() does not reach": """
        log_variance = nn.Parameter(torch.zeros(()))
        optimizer = torch.optim.SGD([*model.parameters(), log_variance], lr=0.01)
        for x in batches:
            model.zero_grad()
            (loss_of(x) / log_variance.exp() + log_variance).backward()
            optimizer.step()  # here
    """,
}
LOOK_ALIKES = {
    "gradients that are cleared by hand": """
        optimizer = descent(model)
        for x in batches:
            loss_of(x).backward()
            optimizer.step()
            for weight in model.parameters():
                weight.grad.data.zero_()
    """,
    "gradients that are assigned, with no backward and no clear": """
        optimizer = descent(model)
        for x in batches:
            for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss_of(x), model.parameters())):
                weight.grad = gradient
            optimizer.step()
    """,
    "an optimizer that only clears, beside an update by hand": """
        optimizer = descent(model)
        for x in batches:
            optimizer.zero_grad()
            loss_of(x).backward()
            for weight in model.parameters():
                weight.data -= 0.01 * weight.grad.sign()
    """,
    "a first gradient that only finds the way uphill, and is cleared": """
        optimizer = descent(model)
        for x in batches:
            optimizer.zero_grad()
            loss_of(x.requires_grad_()).backward()
            attacked = (x + 0.1 * x.grad.sign()).detach()
            optimizer.zero_grad()
            loss_of(attacked).backward()
            optimizer.step()
    """,
    "a critic that is cleared of the actor's gradient in time": """
        actor, critic = descent(body), descent(head)
        for x in batches:
            F.mse_loss(head(x), x[:, :1]).backward()
            critic.step()
            (-head(body(x)).mean()).backward()
            actor.step()
            model.zero_grad()
    """,
    "batches that are dropped after their backward": """
        optimizer = descent(model)
        for number, x in enumerate(batches):
            optimizer.zero_grad()
            loss_of(x * (50 if number % 4 == 0 else 1)).backward()
            if head.weight.grad.norm() < 5:
                optimizer.step()
    """,
    "a single batch that is skipped for its bad loss, after steps that lost nothing": """
        optimizer = descent(model)
        for number, x in enumerate(batches):
            optimizer.zero_grad()
            loss = loss_of(x) * (torch.nan if number == 5 else 1)
            loss.backward()
            if loss.isfinite():
                optimizer.step()
    """,
    "a step for each epoch, on the sum of all its batches": """
        optimizer = descent(model)
        for epoch in range(2):
            optimizer.zero_grad()
            for x in batches:
                (loss_of(x) / len(batches)).backward()
            optimizer.step()
    """,
}
