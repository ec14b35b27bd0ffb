"""Small real trainings whose losses rise although they are sound, in NumPy. Seeded."""

import numpy as np

PROMPTS, TOKENS, WORDS, GROUP = 16, 4, 6, 8
KL_WEIGHT = 0.04

# GRPO's surrogate is 0 on fresh samples, which leaves the KL term. REINFORCE's wanders round 0.
POLICY_LOSSES = "GRPO", "REINFORCE", "REINFORCE with a running baseline"


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def memorise(examples, rate):
    """The losses of four epochs on bags of rare words with random labels, under weight decay.

    The loss steps down as each epoch begins, and creeps up as the last one is forgotten.
    """
    rng, weights, losses = np.random.default_rng(0), np.zeros((50_000, 10)), []
    bags, labels = rng.integers(len(weights), size=(examples, 8)), rng.integers(10, size=examples)
    for _ in range(4):
        for rows in rng.permutation(examples).reshape(-1, 32):
            logs = log_softmax(weights[bags[rows]].sum(1))
            losses.append(-logs[np.arange(32), labels[rows]].mean())
            error = np.exp(logs) - np.eye(10)[labels[rows]]
            np.add.at(weights, bags[rows], -rate * error[:, None])
            if len(losses) % 10 == 0:
                weights *= 0.99
    return np.array(losses)


class Policy:
    """A softmax policy that answers each prompt with tokens, and earns the share that are right.

    Each update samples a group of answers to two prompts, and takes an Adam step.
    """

    def __init__(self, loss, seed):
        self.loss, self.rng = loss, np.random.default_rng(seed)
        self.answers = self.rng.integers(WORDS, size=(PROMPTS, TOKENS))
        self.logits = self.rng.normal(0, 0.5, (PROMPTS, TOKENS, WORDS))
        self.reference = log_softmax(self.logits)
        self.mean, self.square = np.zeros_like(self.logits), np.zeros_like(self.logits)
        self.updates, self.baseline = 0, None

    @property
    def reward(self):
        """The expected one."""
        chances = np.exp(log_softmax(self.logits))
        return np.take_along_axis(chances, self.answers[..., None], -1).mean()

    def __call__(self, rate):
        """One update. Returns its loss."""
        prompts = self.rng.choice(PROMPTS, 2, replace=False)
        logs = log_softmax(self.logits[prompts])
        words = (logs + self.rng.gumbel(size=(GROUP, *logs.shape))).argmax(-1)
        advantages = self.advantages((words == self.answers[prompts]).mean(-1))[..., None]
        chosen = np.eye(WORDS)[words]
        weights = -advantages
        if self.loss == "GRPO":
            gap = (chosen * (self.reference[prompts] - logs)).sum(-1)
            loss = (KL_WEIGHT * (np.exp(gap) - gap - 1) - advantages).mean()
            weights = weights + KL_WEIGHT * (1 - np.exp(gap))
        else:
            loss = -(advantages * (chosen * logs).sum(-1)).mean()
        slope = np.zeros_like(self.logits)
        slope[prompts] = (weights[..., None] * (chosen - np.exp(logs))).mean(0)
        self.descend(slope, rate)
        return float(loss)

    def advantages(self, rewards):
        if "baseline" not in self.loss:
            return (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)
        before = rewards.mean() if self.baseline is None else self.baseline
        self.baseline = 0.9 * before + 0.1 * rewards.mean()
        return rewards - before

    def descend(self, slope, rate):
        self.updates += 1
        self.mean += 0.1 * (slope - self.mean)
        self.square += 0.001 * (slope**2 - self.square)
        size = np.sqrt(self.square / (1 - 0.999**self.updates)) + 1e-8
        self.logits -= rate * self.mean / (1 - 0.9**self.updates) / size
