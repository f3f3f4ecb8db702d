SETUP = """
    from torch.nn.utils import clip_grad_norm_
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = torch.randn(16, 8, 4)
    def loss_of(x):
        return F.mse_loss(model(x), 9 * x[:, :1])
"""
FAULTY = {
    "before a step whose closure makes the gradients anew": """
        for x in batches:
            def closure():
                optimizer.zero_grad()
                loss_of(x).backward()
            clip_grad_norm_(model.parameters(), 0.5)  # here
            optimizer.step(closure)
    """,
    "a trainer that keeps the iterator": """
        class Trainer:
            def __init__(self):
                self.weights = model.parameters()
            def update(self, x):
                optimizer.zero_grad()
                loss_of(x).backward()
                clip_grad_norm_(self.weights, 0.5)  # here
                optimizer.step()
        trainer = Trainer()
        for x in batches:
            trainer.update(x)
    """,
    "an iterator that the log has used up": """
        for x in batches:
            optimizer.zero_grad()
            loss_of(x).backward()
            weights = (weight for weight in model.parameters() if weight.grad is not None)
            largest = max(weight.grad.abs().max() for weight in weights)
            clip_grad_norm_(weights, 0.5)  # here
            optimizer.step()
    """,
    "once before the loop, as if it were a setting": """
        clip_grad_norm_(model.parameters(), 0.5)  # here
        for x in batches:
            optimizer.zero_grad()
            loss_of(x).backward()
            optimizer.step()
    """,
    "unscaling that comes a line too late": """
        scaler = torch.amp.GradScaler("cpu")
        for x in batches:
            optimizer.zero_grad()
            scaler.scale(loss_of(x)).backward()
            clip_grad_norm_(model.parameters(), 0.5)  # here
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    """,
    "after the step, with few updates that are far apart": """
        for number, x in enumerate(batches.repeat(3, 1, 1), 1):
            loss_of(x).backward()
            if number % 8 == 0:
                optimizer.step()
                clip_grad_norm_(model.parameters(), 0.5)  # here
                optimizer.zero_grad()
    """,
}
LOOK_ALIKES = {
    "inside the closure of a step": """
        for x in batches:
            def closure():
                optimizer.zero_grad()
                loss_of(x).backward()
                clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step(closure)
    """,
    "in a hook that runs before each step": """
        def clip(*arguments):
            clip_grad_norm_(model.parameters(), 0.5)
        optimizer.register_step_pre_hook(clip)
        for x in batches:
            optimizer.zero_grad()
            loss_of(x).backward()
            optimizer.step()
    """,
    "after the step of one part, and before that of the other": """
        first, second = (torch.optim.SGD(model[index].parameters(), lr=0.01) for index in (0, 2))
        for x in batches:
            model.zero_grad()
            loss_of(x).backward()
            first.step()
            clip_grad_norm_(model[2].parameters(), 0.5)
            second.step()
    """,
    "without unscaling, under a scaler that is switched off": """
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        for x in batches:
            optimizer.zero_grad()
            scaler.scale(loss_of(x)).backward()
            clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
    """,
    "for each sample, into a sum that replaces the gradients": """
        for x in batches[:8]:
            sums = [torch.zeros_like(weight) for weight in model.parameters()]
            for sample in x[:3].split(1):
                optimizer.zero_grad()
                loss_of(sample).backward()
                clip_grad_norm_(model.parameters(), 0.5)
                sums = [total + weight.grad for total, weight in zip(sums, model.parameters())]
            for total, weight in zip(sums, model.parameters()):
                weight.grad = total + 0.1 * torch.randn_like(total)
            optimizer.step()
    """,
    "at the top of a loop that accumulates, where the first finds nothing": """
        for number, x in enumerate(batches):
            if number % 2 == 0:
                clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
            loss_of(x).backward()
    """,
    "in a trial of the update without a gradient, before the training": """
        def update():
            clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        update()
        for x in batches:
            loss_of(x).backward()
            update()
    """,
    "at the top of the loop, for the gradients of the turn before": """
        loss_of(batches[0]).backward()
        for x in batches:
            clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            loss_of(x).backward()
    """,
    "after the step, with a limit so large that it only measures the norm": """
        for x in batches:
            optimizer.zero_grad()
            loss_of(x).backward()
            optimizer.step()
            norm = clip_grad_norm_(model.parameters(), 1e9)
    """,
    "once, after the first step, to print the norm": """
        for number, x in enumerate(batches):
            optimizer.zero_grad()
            loss_of(x).backward()
            optimizer.step()
            if number == 0:
                print(clip_grad_norm_(model.parameters(), 0.5))
    """,
    "without unscaling, under a scaler that is held at one": """
        scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=10**9)
        for x in batches:
            optimizer.zero_grad()
            scaler.scale(loss_of(x)).backward()
            clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
    """,
}
