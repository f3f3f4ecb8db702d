SETUP = """
    x, weight = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    def differentiate(output):
        F.mse_loss(output, torch.randn_like(output)).backward()
"""
FAULTY = {
    "an activation that forgets the incoming gradient": """
        class Softplus(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return F.softplus(x)
            @staticmethod
            def backward(ctx, upstream):
                (x,) = ctx.saved_tensors
                return x.sigmoid()  # here
        differentiate(Softplus.apply(x))
    """,
    "a square matrix that is not transposed": """
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(x, weight)
                return x @ weight
            @staticmethod
            def backward(ctx, upstream):
                x, weight = ctx.saved_tensors
                return upstream @ weight, x.T @ upstream  # here
        differentiate(Product.apply(x, weight))
    """,
    "a softmax with only the diagonal of its Jacobian": """
        class Softmax(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                y = x.softmax(1)
                ctx.save_for_backward(y)
                return y
            @staticmethod
            def backward(ctx, upstream):
                (y,) = ctx.saved_tensors
                return upstream * y * (1 - y)  # here
        differentiate(Softmax.apply(x))
    """,
    "gradients in the order of another signature": """
        class Gate(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(x, weight)
                return x * weight.sigmoid()
            @staticmethod
            def backward(ctx, upstream):
                x, weight = ctx.saved_tensors
                gate = weight.sigmoid()
                return upstream * x * gate * (1 - gate), upstream * gate  # here
        differentiate(Gate.apply(x, weight))
    """,
    "a mean whose backward is that of a sum": """
        class MeanSquare(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.pow(2).mean(1)
            @staticmethod
            def backward(ctx, upstream):
                (x,) = ctx.saved_tensors
                return 2 * x * upstream[:, None]  # here
        differentiate(MeanSquare.apply(x))
    """,
    "the input saved where the formula wants the output": """
        class Tanh(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.tanh()
            @staticmethod
            def backward(ctx, upstream):
                (x,) = ctx.saved_tensors
                return upstream * (1 - x**2)  # here
        differentiate(Tanh.apply(x))
    """,
    "a lookup whose repeated rows overwrite each other": """
        class Lookup(torch.autograd.Function):
            @staticmethod
            def forward(ctx, weight, rows):
                ctx.save_for_backward(weight, rows)
                return weight[rows].sin()
            @staticmethod
            def backward(ctx, upstream):
                weight, rows = ctx.saved_tensors
                total = torch.zeros_like(weight)
                total[rows] = upstream * weight[rows].cos()
                return total, None  # here
        differentiate(Lookup.apply(weight, torch.tensor([0, 2, 2, 2, 3])))
    """,
}
LOOK_ALIKES = {
    "a softmax with its whole Jacobian": """
        class Softmax(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                y = x.softmax(1)
                ctx.save_for_backward(y)
                return y
            @staticmethod
            def backward(ctx, upstream):
                (y,) = ctx.saved_tensors
                return y * (upstream - (upstream * y).sum(1, keepdim=True))
        differentiate(Softmax.apply(x))
    """,
    "a symmetric matrix that is not transposed": """
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, matrix):
                ctx.save_for_backward(x, matrix)
                return x @ matrix
            @staticmethod
            def backward(ctx, upstream):
                x, matrix = ctx.saved_tensors
                return upstream @ matrix, x.T @ upstream
        differentiate(Product.apply(x, weight + weight.T))
    """,
    "a spike with a smooth surrogate": """
        class Spike(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return (x > 0).float()
            @staticmethod
            def backward(ctx, upstream):
                (x,) = ctx.saved_tensors
                return upstream / (1 + 10 * x.abs()) ** 2
        differentiate(Spike.apply(x))
    """,
    "an exponential whose gradient is clipped": """
        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.exp()
            @staticmethod
            def backward(ctx, upstream):
                (x,) = ctx.saved_tensors
                return (upstream * x.exp()).clamp(-1, 1)
        differentiate(Exp.apply(x))
    """,
    "a ReLU with inputs on its kink": """
        class Relu(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.clamp(min=0)
            @staticmethod
            def backward(ctx, upstream):
                (x,) = ctx.saved_tensors
                return upstream * (x > 0)
        differentiate(Relu.apply(x.triu()))
    """,
    "dropout, which draws anew in each call": """
        class Drop(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                mask = 2 * (torch.rand_like(x) < 0.5)
                ctx.save_for_backward(mask)
                return x * mask
            @staticmethod
            def backward(ctx, upstream):
                (mask,) = ctx.saved_tensors
                return upstream * mask
        differentiate(Drop.apply(x))
    """,
    "a product that is computed in bfloat16": """
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(x, weight)
                return (x.bfloat16() @ weight.bfloat16()).float()
            @staticmethod
            def backward(ctx, upstream):
                x, weight = ctx.saved_tensors
                return upstream @ weight.T, x.T @ upstream
        differentiate(Product.apply(x, weight))
    """,
}
