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
    "an update by hand that clears all gradients but the last": """
        for x in batches:
            loss_of(x).backward()
            for weight in model.parameters():
                weight.data -= 0.01 * weight.grad  # here
            body.weight.grad = body.bias.grad = head.weight.grad = None
    """,
    "gradients that are never cleared, with few steps that are far apart": """
        optimizer = descent(model)
        for number, x in enumerate(batches, 1):
            loss_of(x).backward()
            if number % 10 == 0:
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
    "a run that ends before its first sum is complete": """
        optimizer = descent(model)
        for number, x in enumerate(batches[:20], 1):
            loss_of(x).backward()
            if number % 32 == 0:
                optimizer.step()
    """,
    "a run that ends in the middle of a sum that is longer than those before": """
        optimizer = descent(model)
        for number, x in enumerate(batches):
            loss_of(x).backward()
            if number < 4:
                optimizer.step()
                optimizer.zero_grad()
    """,
    "one step at the very end, on the sum of many batches": """
        def main():
            optimizer = descent(model)
            for x in batches.repeat(2, 1, 1)[:60]:
                loss_of(x).backward()
            optimizer.step()
        main()
    """,
    "a run that ends before the second optimizer has its turn": """
        first, second = descent(body), descent(head)
        for number, x in enumerate(batches[:8]):
            model.zero_grad()
            loss_of(x).backward()
            (first if number < 10 else second).step()
    """,
    "a head that adds up more batches than the body, from the same loss": """
        often, seldom = descent(body), descent(head)
        for number, x in enumerate(batches, 1):
            loss_of(x).backward()
            often.step()
            often.zero_grad()
            if number % 4 == 0:
                seldom.step()
                seldom.zero_grad()
    """,
    "a weight that is pushed uphill by hand while its gradients add up": """
        optimizer = descent(model)
        for x in batches[:6]:
            saved = body.weight.detach().clone()
            for attack in range(4):
                loss_of(x).backward()
                body.weight.data += 0.01 * body.weight.grad.sign()
            body.weight.data.copy_(saved)
            optimizer.step()
            optimizer.zero_grad()
    """,
    "the sum of two slopes, which is taken out of .grad before the update by hand": """
        point = torch.ones(4, requires_grad=True)
        for step in range(8):
            point.pow(2).sum().backward()
            start = point.detach().clone()
            point.data -= 0.1 * point.grad
            point.pow(2).sum().backward()
            both, point.grad = point.grad, None
            point.data.copy_(start - 0.05 * both)
    """,
    "an optimizer that only clears, for the saliency maps of a model in eval mode": """
        optimizer = descent(model.eval())
        for x in batches:
            optimizer.zero_grad()
            loss_of(x.requires_grad_()).backward()
            saliency = x.grad.abs()
    """,
    "an optimizer that only clears, for gradients that are read after a burn-in": """
        optimizer, importance = descent(model), 0
        for number, x in enumerate(batches):
            optimizer.zero_grad()
            loss_of(x).backward()
            if number >= 5:
                importance += head.weight.grad**2
    """,
    "an optimizer that only clears, for gradients of which only the first are read": """
        optimizer = descent(model)
        for number, x in enumerate(batches):
            optimizer.zero_grad()
            loss_of(x).backward()
            if number == 0:
                print(head.weight.grad.norm())
    """,
    "an optimizer that only clears, for three updates from gradients that a hook takes": """
        def main():
            optimizer, taken = descent(head), []
            head.weight.register_hook(taken.append)
            for x in batches[:3]:
                optimizer.zero_grad()
                head(x).pow(2).mean().backward()
                head.weight.data -= 0.01 * taken.pop()
        main()
    """,
    "an optimizer that only clears, for such updates after a burn-in": """
        optimizer, taken = descent(head), []
        head.weight.register_hook(taken.append)
        for number, x in enumerate(batches):
            optimizer.zero_grad()
            head(x).pow(2).mean().backward()
            if number >= 5:
                head.weight.data -= 0.01 * taken.pop()
    """,
    "a target network with an optimizer that only clears": """
        import copy
        target = copy.deepcopy(model)
        optimizer, for_target = descent(model), descent(target)
        for x in batches:
            optimizer.zero_grad()
            for_target.zero_grad()
            F.mse_loss(model(x), 1 + target(x)).backward()
            optimizer.step()
    """,
}
