"""Loops of other projects. They need `pip install -e '.[benchmarks]'`, and GPT-2 is downloaded once."""

import tempfile

import torch
from torch import nn

from loops.plain_torch import adam_loop


def ppo():
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=512, seed=0, device="cpu")
    return lambda: agent.learn(4096)


def neural_ode():
    """The solver picks its own steps, so the graph's length varies."""
    from torchdiffeq import odeint

    field = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))
    times = torch.linspace(0, 3, 10)
    circle = torch.stack([times.cos(), times.sin()], dim=1).unsqueeze(1)

    def loss():
        radii = 3 * torch.rand(20, 1)
        paths = odeint(lambda _, point: field(point), circle[0] * radii, times, rtol=1e-5, atol=1e-7)
        return (paths - circle * radii).abs().mean()

    return adam_loop(field, loss, 100)


def spiking():
    import snntorch

    hidden, output = nn.Linear(196, 128), nn.Linear(128, 10)
    hidden_neurons, output_neurons = snntorch.Leaky(beta=0.95), snntorch.Leaky(beta=0.95)
    images, digits = torch.rand(64, 196), torch.randint(10, (64,))

    def loss():
        hidden_potential, output_potential = hidden_neurons.reset_mem(), output_neurons.reset_mem()
        total = torch.zeros(())
        for _ in range(25):
            spikes, hidden_potential = hidden_neurons(hidden(images), hidden_potential)
            _, output_potential = output_neurons(output(spikes), output_potential)
            total = total + nn.functional.cross_entropy(output_potential, digits)
        return total

    return adam_loop(nn.ModuleList([hidden, output]), loss, 100)


def lora(compiled=False):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50_000, (60, 32))]
    arguments = TrainingArguments(
        tempfile.gettempdir(),
        num_train_epochs=1,
        per_device_train_batch_size=2,
        save_strategy="no",
        use_cpu=True,
        torch_compile=compiled,
    )
    return Trainer(model, arguments, train_dataset=texts).train


def lora_compiled():
    """The time includes Dynamo's tracing. Run it once beforehand, so that all runs find the compiled kernels."""
    return lora(compiled=True)
