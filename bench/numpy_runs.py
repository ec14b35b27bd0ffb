"""Small, seeded trainings in NumPy whose losses rise although nothing is wrong with them."""

import numpy as np

# The classifier of `memorise`. An example is a bag of a few words from a large vocabulary.
VOCABULARY_SIZE = 50_000
WORDS_IN_A_BAG = 8
CLASSES = 10
BATCH_SIZE = 32
EPOCHS = 4
# The weights are multiplied by WEIGHT_DECAY_FACTOR once in WEIGHT_DECAY_EVERY updates.
WEIGHT_DECAY_EVERY = 10
WEIGHT_DECAY_FACTOR = 0.99

# The task of `Policy`. Each prompt has one right answer, which is a few tokens long.
PROMPTS = 16
ANSWER_LENGTH = 4
TOKEN_CHOICES = 6
PROMPTS_IN_AN_UPDATE = 2
GROUP_SIZE = 8  # The answers that are sampled for a prompt.
KL_WEIGHT = 0.04

# GRPO's surrogate loss is 0 on fresh samples, which leaves only its KL term. REINFORCE's loss
# wanders round 0.
POLICY_LOSSES = ("GRPO", "REINFORCE", "REINFORCE with a running baseline")


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def memorise(examples: int, rate: float) -> np.ndarray:
    """The losses of a linear classifier that memorises random labels, under weight decay.

    The loss steps down as each epoch begins, and creeps up as the previous epoch is forgotten.

    Args:
        examples: The number of examples, which must be a multiple of the batch size.
        rate: The learning rate of SGD.
    """
    rng = np.random.default_rng(0)
    bags = rng.integers(VOCABULARY_SIZE, size=(examples, WORDS_IN_A_BAG))
    labels = rng.integers(CLASSES, size=examples)
    weights = np.zeros((VOCABULARY_SIZE, CLASSES))

    losses = []
    for _ in range(EPOCHS):
        for rows in rng.permutation(examples).reshape(-1, BATCH_SIZE):
            log_probabilities = log_softmax(weights[bags[rows]].sum(1))
            losses.append(-log_probabilities[np.arange(BATCH_SIZE), labels[rows]].mean())
            logit_gradients = np.exp(log_probabilities) - np.eye(CLASSES)[labels[rows]]
            np.add.at(weights, bags[rows], -rate * logit_gradients[:, None])
            if len(losses) % WEIGHT_DECAY_EVERY == 0:
                weights *= WEIGHT_DECAY_FACTOR
    return np.array(losses)


class Policy:
    """A softmax policy that answers prompts with tokens. Its reward is the share that are right.

    Call it with a learning rate for one update, which samples a group of answers to two prompts
    and takes a step of Adam.

    Args:
        loss: One of `POLICY_LOSSES`.
        seed: The seed of the task, the first weights and the sampling.
    """

    def __init__(self, loss: str, seed: int) -> None:
        self._loss_name = loss
        self._rng = np.random.default_rng(seed)
        self._right_answers = self._rng.integers(TOKEN_CHOICES, size=(PROMPTS, ANSWER_LENGTH))
        self.logits = self._rng.normal(0, 0.5, (PROMPTS, ANSWER_LENGTH, TOKEN_CHOICES))
        # The log-probabilities of the untrained policy, for GRPO's KL term.
        self._reference = log_softmax(self.logits)
        self._baseline: float | None = None  # The running mean of the rewards.
        # The state of Adam.
        self._updates = 0
        self._first_moment = np.zeros_like(self.logits)
        self._second_moment = np.zeros_like(self.logits)

    @property
    def reward(self) -> float:
        """The expected reward of the policy as it is now."""
        probabilities = np.exp(log_softmax(self.logits))
        return np.take_along_axis(probabilities, self._right_answers[..., None], -1).mean()

    def __call__(self, rate: float) -> float:
        """Make one update at this learning rate, and return its loss."""
        prompts = self._rng.choice(PROMPTS, PROMPTS_IN_AN_UPDATE, replace=False)
        log_probabilities = log_softmax(self.logits[prompts])
        # The largest logit after Gumbel noise is a sample of the softmax. The axes of the samples
        # are the member of the group, the prompt and the position in the answer.
        gumbel_noise = self._rng.gumbel(size=(GROUP_SIZE, *log_probabilities.shape))
        tokens = (log_probabilities + gumbel_noise).argmax(-1)
        one_hot_tokens = np.eye(TOKEN_CHOICES)[tokens]
        rewards = (tokens == self._right_answers[prompts]).mean(-1)
        advantages = self._advantages(rewards)[..., None]

        # `token_gradients` is the loss's derivative by the log-probability of each sampled token.
        if self._loss_name == "GRPO":
            log_ratios = (one_hot_tokens * (self._reference[prompts] - log_probabilities)).sum(-1)
            kl_estimates = np.exp(log_ratios) - log_ratios - 1
            loss = (KL_WEIGHT * kl_estimates - advantages).mean()
            token_gradients = -advantages + KL_WEIGHT * (1 - np.exp(log_ratios))
        else:
            token_log_probabilities = (one_hot_tokens * log_probabilities).sum(-1)
            loss = -(advantages * token_log_probabilities).mean()
            token_gradients = -advantages

        gradient = np.zeros_like(self.logits)
        log_softmax_gradients = one_hot_tokens - np.exp(log_probabilities)
        gradient[prompts] = (token_gradients[..., None] * log_softmax_gradients).mean(0)
        self._adam_step(gradient, rate)
        return float(loss)

    def _advantages(self, rewards: np.ndarray) -> np.ndarray:
        """The rewards less a running baseline, or else standardised within each prompt's group."""
        if "baseline" not in self._loss_name:
            return (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)
        baseline = rewards.mean() if self._baseline is None else self._baseline
        self._baseline = 0.9 * baseline + 0.1 * rewards.mean()
        return rewards - baseline

    def _adam_step(self, gradient: np.ndarray, rate: float) -> None:
        """Adam with its usual settings: betas of 0.9 and 0.999, and an epsilon of 1e-8."""
        self._updates += 1
        self._first_moment += 0.1 * (gradient - self._first_moment)
        self._second_moment += 0.001 * (gradient**2 - self._second_moment)
        denominator = np.sqrt(self._second_moment / (1 - 0.999**self._updates)) + 1e-8
        self.logits -= rate * self._first_moment / (1 - 0.9**self._updates) / denominator
