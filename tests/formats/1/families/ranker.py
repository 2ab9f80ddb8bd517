import torch


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.activation = "tanh"
        self.gains = {"query": 2.0, "passage": 3.0}
        self.register_buffer("offset", torch.arange(4.0), persistent=False)
        self.scale = torch.tensor([0.5, 1.5, 2.5, 3.5])

    def forward(self, x, role="query"):
        y = self.layer(x + self.offset) * self.scale
        return (y.tanh() if self.activation == "tanh" else y.relu()) * self.gains[role]


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scorer, self.counter = Scorer(), Counter()

    def forward(self, x, role="query"):
        return self.counter(self.scorer(x, role))
