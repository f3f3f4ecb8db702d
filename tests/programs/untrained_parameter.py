SETUP = """
    import copy
    from torch.utils.checkpoint import checkpoint
    model = nn.Sequential()
    model.body, model.squash, model.head = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)
    def descent(*parts):
        return torch.optim.SGD(nn.ModuleList(parts).parameters(), lr=0.01)
    def error(x):
        return F.mse_loss(model(x), x)
    def train(optimizer, loss_of=error, steps=16):
        global step
        for step, x in enumerate(torch.randn(steps, 4, 4)):
            optimizer.zero_grad()
            loss_of(x).backward()
            optimizer.step()
"""
FAULTY = {
    "a plain tensor as a matrix, with the shape of the batch": """
        mixing = torch.randn(4, 4).requires_grad_()  # here
        train(descent(model), lambda x: F.mse_loss(model(x) @ mixing, x))
    """,
    "a plain tensor as a gain for each feature": """
        gain = torch.ones(4).requires_grad_()  # here
        train(descent(model), lambda x: F.mse_loss(model(x) * gain, x))
    """,
    "a plain tensor as the weight of a loss": """
        balance = torch.ones(()).requires_grad_()  # here
        train(descent(model), lambda x: error(x) * balance)
    """,
    "an offset of scores that are only averaged": """
        offset = nn.Parameter(torch.zeros(4))  # here
        train(descent(model), lambda x: (model(x) + offset).mean())
    """,
    "centres that the features are drawn to": """
        centres = nn.Parameter(torch.randn(4, 4))  # here
        train(descent(model), lambda x: F.mse_loss(model(x), F.normalize(centres)))
    """,
    "a large layer that is added after the optimizer was built": """
        optimizer = descent(model)
        model.append(nn.Linear(4, 40))  # here
        train(optimizer, lambda x: model(x).pow(2).mean())
    """,
    "a backbone that is unfrozen after the optimizer was built": """
        model.body = nn.Linear(4, 4).requires_grad_(False)  # here
        def loss_of(x):
            model.body.requires_grad_(step >= 5)
            return error(x)
        train(descent(model.head), loss_of, steps=30)
    """,
    "a large parameter that is cast after it was wrapped": """
        model.table = nn.Parameter(torch.randn(4, 40)).double()  # here
        train(descent(model), lambda x: (model(x).double() @ model.table).pow(2).mean())
    """,
    "a twin whose optimizer was built from the original": """
        twin = copy.deepcopy(model)  # here
        for_twin = descent(model)
        for_twin.register_step_pre_hook(lambda *given: twin.zero_grad())
        optimizer = descent(model)
        optimizer.register_step_post_hook(lambda *given: for_twin.step())
        train(optimizer, lambda x: error(x) + F.mse_loss(twin(x), x))
    """,
    "a layer that an update by hand leaves out": """
        last = nn.Linear(4, 4)  # here
        for x in torch.randn(16, 4, 4):
            F.mse_loss(last(model(x)), x).backward()
            for weight in model.parameters():
                weight.data -= 0.01 * weight.grad
                weight.grad = None
    """,
    "a layer that is made anew in every other step": """
        def loss_of(x):
            return error(nn.Linear(4, 4)(x) if step % 2 else x)  # here
        train(descent(model), loss_of, steps=30)
    """,
    "a backbone that is unfrozen late, behind a detach that stays": """
        def loss_of(x):
            model.body.requires_grad_(step >= 14)
            return F.mse_loss(model.head(model.body(x).detach()), x)  # here
        train(descent(model), loss_of, steps=40)
    """,
    "a loaded layer in a reentrant checkpoint, whose input stops requiring grad": """
        model.body.load_state_dict(nn.Linear(4, 4).state_dict())
        optimizer = descent(model)
        for step, x in enumerate(torch.randn(40, 4, 4)):
            optimizer.zero_grad(set_to_none=False)
            features = checkpoint(model.body, x.requires_grad_(step < 3), use_reentrant=True)  # here
            model.head(features).pow(2).mean().backward()
            optimizer.step()
    """,
}
LOOK_ALIKES = {
    "coordinates that require grad, with a skip connection": """
        points, last = torch.randn(8, 4, requires_grad=True), nn.Linear(6, 1)
        def loss_of(x):
            hidden = model(points)[:, :2]
            return last(torch.cat([hidden, points], 1)).pow(2).mean()
        train(descent(model, last), loss_of)
    """,
    "a dummy scale, of which a penalty takes the gradient": """
        scale = torch.ones((), requires_grad=True)
        def loss_of(x):
            loss = F.mse_loss(model(x) * scale, x)
            return loss + torch.autograd.grad(loss, scale, create_graph=True)[0] ** 2
        train(descent(model), loss_of)
    """,
    "such a scale as a new parameter in each step": """
        def loss_of(x):
            scale = nn.Parameter(torch.ones(()))
            loss = F.mse_loss(model(x) * scale, x)
            return loss + torch.autograd.grad(loss, scale, create_graph=True)[0] ** 2
        train(descent(model), loss_of)
    """,
    "gates whose gradients measure what each unit is worth": """
        gates = nn.Parameter(torch.ones(4))
        def loss_of(x):
            print(gates.grad)
            return F.mse_loss(model(x) * gates, x)
        train(descent(model), loss_of)
    """,
    "a random network that compares a prediction with its target": """
        features = nn.Linear(4, 4)
        train(descent(model), lambda x: F.mse_loss(features(model(x)), features(x)))
    """,
    "such a network in a reentrant checkpoint": """
        features = nn.Linear(4, 4)
        def loss_of(x):
            return F.mse_loss(checkpoint(features, model(x), use_reentrant=True), features(x).detach())
        train(descent(model), loss_of)
    """,
    "random anchors inside the model, which only give a target": """
        model.anchors = nn.Parameter(torch.randn(4, 4))
        train(descent(*model), lambda x: F.mse_loss(model(x), F.normalize(model.anchors)))
    """,
    "a backbone that is left out, with a penalty on its features": """
        def loss_of(x):
            features = model.body(x)
            return F.mse_loss(model.head(features), x) + 0.01 * features.pow(2).mean()
        train(descent(model.head), loss_of)
    """,
    "a backbone that is left out, after two steps on stored features": """
        train(descent(model.head), lambda x: F.mse_loss(model.head(x if step < 2 else model.body(x)), x))
    """,
    "a backbone that has trained, and is left out of the next optimizer": """
        optimizer = descent(model)
        for step, x in enumerate(torch.randn(70, 4, 4)):
            if step == 6:
                optimizer = descent(model.head)
            model.zero_grad()
            error(x).backward()
            optimizer.step()
    """,
    "a layer in a plain list that has trained, and is left out of the next optimizer": """
        model.extra = [nn.Linear(4, 4)]
        for parts in ([model, *model.extra], [model]):
            train(descent(*parts), lambda x: error(model.extra[0](x)), steps=30)
    """,
    "an encoder of an earlier loop, under a head with as many weights as its decoder": """
        train(descent(model))
        encoder, probe = model.body, nn.Linear(4, 4)
        del model
        train(descent(probe), lambda x: F.mse_loss(probe(encoder(x)), x), steps=30)
    """,
    "a copy that is put into the model after the optimizer was built": """
        optimizer = descent(model)
        both = nn.ModuleDict({"online": model, "target": copy.deepcopy(model)})
        del model
        train(optimizer, lambda x: F.mse_loss(both.online(x), 1 + both.target(x)))
    """,
    "a teacher, beside a layer of the optimizer that is never called": """
        teacher, spare = nn.Linear(4, 4), nn.Linear(4, 4)
        train(descent(model, spare), lambda x: F.mse_loss(model(x), teacher(x)))
    """,
    "a new probe with a new optimizer in each step": """
        for x in torch.randn(8, 4, 4):
            probe = nn.Linear(4, 4)
            train(descent(probe), lambda x: F.mse_loss(probe(x), x), steps=1)
    """,
    "a new network in each step, which is only scored": """
        for x in torch.randn(8, 4, 4):
            nn.Linear(4, 1)(x.requires_grad_()).sum().backward()
            score = x.grad.norm()
    """,
    "a detached backbone in eval mode": """
        model.body.eval()
        train(descent(model), lambda x: F.mse_loss(model.head(model.body(x).detach()), x))
    """,
    "a detached backbone that is frozen a little later": """
        def loss_of(x):
            model.body.requires_grad_(step < 5)
            return F.mse_loss(model.head(model.body(x).detach()), x)
        train(descent(model), loss_of)
    """,
    "a backbone that has trained, and then only gives a metric": """
        def loss_of(x):
            print(model.body(x).mean().item())
            return error(x) if step < 4 else F.mse_loss(model.head(x), x)
        train(descent(model), loss_of, steps=40)
    """,
    "a copy in the optimizer that only gives a metric": """
        first = copy.deepcopy(model)
        def loss_of(x):
            print(first(x).mean().item())
            return error(x)
        train(descent(model, first), loss_of)
    """,
    "a backbone that has trained beside a detached probe, and is then no longer called": """
        def loss_of(x):
            if step >= 4:
                return F.mse_loss(model.head(x), x)
            return F.mse_loss(model.body(x), x) + F.mse_loss(model.head(model.body(x).detach()), x)
        train(descent(model), loss_of, steps=40)
    """,
    "a backbone that is frozen for each forward pass": """
        def loss_of(x):
            features = model.body.requires_grad_(False)(x)
            model.body.requires_grad_(True)
            return F.mse_loss(model.head(features), x)
        train(descent(model), loss_of)
    """,
    "an optimizer with a rate of zero, beside updates by hand": """
        optimizer, point = torch.optim.SGD(model.parameters(), lr=0.0), torch.ones(4, requires_grad=True)
        def loss_of(x):
            if point.grad is not None:
                point.data -= 0.01 * point.grad
            point.grad = None
            return error(x + point)
        train(optimizer, loss_of, steps=20)
    """,
}
