"""Small models and images for the tests. It is also a user's model file: `nets.py:Small`."""

import torch
from torch import nn

# Not in alphabetical order, so that a test fails where order is guessed.
CLASSES = ["upright", "level", "rising", "falling"]
MEAN, STD = [0.5, 0.45, 0.55], [0.05, 0.06, 0.04]
SIZE = 16


class Small(nn.Sequential):
    def __init__(self, classes=4, width=8, channels=3):
        super().__init__(
            nn.Conv2d(channels, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.Tanh(),
            nn.Conv2d(width, width, 3, stride=2),
            nn.SiLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(width, classes),
        )


class Hybrid(nn.Module):
    """Has everything that surrogate edits apply to: max-pooling, residual blocks with ReLUs, and attention."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.MaxPool2d(2))
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(width, width, 1), nn.ReLU(inplace=True), nn.Conv2d(width, width, 1))
            for _ in range(2)
        )
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, 4)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.first(x)
        x = (x + self.second(x)).flatten(2).mT
        x = x + nn.functional.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1))[:, 0]
        return self.head(x.mean(1))


def make_hybrid_net(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return Hybrid().eval()


class WrappedModule(nn.Module):
    """Applies the function `before` to the input of `module`, and `after` to its output."""

    def __init__(self, module, after=lambda y: y, before=lambda x: x):
        super().__init__()
        self.module, self.after, self.before = module, after, before

    def forward(self, x):
        return self.after(self.module(self.before(x)))


def make_small_net(seed, **settings):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = Small(**settings)
        net[1].running_mean.normal_(0, 0.2)
        net[1].running_var.uniform_(0.05, 0.2)
    return net.eval()


def make_noise_images(count, seed=0, shape=(3, 12, 12)):
    return torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(seed)) / 255


def make_stripe_images(count, seed):
    """Return images of faint stripes in noise, and their labels, which are the stripes' directions."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 4
    y, x = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    coordinates = torch.stack([x, y, x + y, x - y])[labels, None]
    waves = torch.sin(1.3 * coordinates + 6.3 * torch.rand(count, 1, 1, 1, generator=generator))
    images = torch.tensor(MEAN).view(3, 1, 1) + 0.04 * waves
    images = images + 0.03 * torch.randn(count, 3, SIZE, SIZE, generator=generator)
    return (images * 255).round() / 255, labels


def train_small_net(seed, width):
    net = make_small_net(seed, width=width).train()
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for step in range(80):
        images, labels = make_stripe_images(32, 1000 * seed + step)
        inputs = (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()
    return net.eval()
