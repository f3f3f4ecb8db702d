"""Many graphs in one variable: a leak if it collects them, and none if each belongs to a model."""


def test_a_population_whose_members_each_keep_their_last_output_is_no_leak(watched):
    source = """
        class Member(nn.Linear):
            def forward(self, x):
                self.last = super().forward(x).tanh()
                return self.last
        population = [Member(2, 1) for _ in range(80)]
        for member in population:
            member(torch.ones(2)).sum().backward()
    """
    assert watched(source).kinds == []
