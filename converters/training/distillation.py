"""The second phase of training: distills the teacher's recorded outputs into the head.

The head is unrolled for several steps on its own hidden states, as it runs when it drafts. In shapes, B is the texts of
a batch, L their length, and N the draft chains in each.
"""

import dataclasses
import functools
import itertools
import operator
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from converters.training.corpus import Corpus, Entry, Text, read_text, subsample
from converters.training.teacher import MainModel
from drafters.mtp_head import Cache, Guess, Head, Place, apply_rope, split_by_block
from litert_executor.bundle.contract import MASKED
from litert_executor.store import storage

DEPTH = 4  # steps in a chain
_TEACHER_SHARPNESS = 2.0  # on its logits, because greedy decoding accepts only its likeliest token
_STATE_LOSS_WEIGHT = 4.0  # the hidden states carry more information than the token alone
_ACCEPTANCE_WEIGHT = 4.0  # cross-entropy alone spends the head on tokens that it will never get right
_PROMPT_WEIGHT = 0.25  # how often a chain starts in a prompt, relative to an answer
_GAP_PROBABILITY = 0.3
_MAX_GAP = 1536  # positions

# The learning rates of a head with random weights, of one that was transferred, and of one that was made for the model.
NEW_HEAD_RATE = 3e-3
TRANSFERRED_HEAD_RATE = 2e-3
REUSED_HEAD_RATE = 8e-4  # at the rate above, a short run leaves it worse than it was
_WEIGHT_DECAY = 0.1
_WARMUP_STEPS = 10
_DECAY_SHARE = 0.7  # the last part of the time, in which the learning rate falls to zero
_CHAINS_PER_STEP = 1024
_TOKENS_PER_CHAIN = 4
_SAVE_SECONDS = 60.0
_SCORED_TOKENS = 12_000  # of the held-out data
_SCORED_CHAINS = 2000
_TOKENS_IN_MEMORY = 200_000  # of projected texts: 2 GB at most
_TEXT_SHAPE = operator.attrgetter("length", "prefix_length")  # texts of one shape can be stacked

_BETA_1 = 0.9
_BETA_2 = 0.98
_EIGENBASIS_STEPS = 20  # between eigendecompositions


@dataclasses.dataclass(frozen=True)
class ProjectedText(Text):
    """A text after the head's input projections: `activations` and `embeddings` are both [L, inner_size]."""

    embeddings: Tensor


def stack_texts(texts: Sequence[ProjectedText]) -> ProjectedText:
    """A batch: every field gains a first dimension, B."""
    return ProjectedText(**{name: torch.stack([getattr(text, name) for text in texts]) for name in vars(texts[0])})


@dataclasses.dataclass(frozen=True)
class ChainStep:
    """One step of all chains."""

    guess: Guess
    positions: Tensor  # [B, N], of the input tokens
    loss: Tensor  # [], summed over the chains


class DraftChains:
    """Runs chains of draft steps over recorded texts, with the true tokens as inputs.

    A chain starts at the last emitted token, at position p, which is not cached yet. Every step of the chain has the
    rope of position p, and attends to slots 0 to p - 1.
    """

    def __init__(self, head: Head, model: MainModel) -> None:
        self._head = head
        self._model = model
        self._frequencies = model.rope_frequencies.to(head.tokens.device)
        self._columns = head.columns(model.spec.vocabulary_size)
        # When it drafts, the head's state is projected out and in again between steps. That is near the identity.
        self._round_trip = head.state_in @ head.state_out if head.sizes.projects else None

    @torch.no_grad()
    def project(self, text: Text) -> ProjectedText:
        inputs = torch.cat([self._model.embeddings(text.tokens), text.activations], dim=-1)
        embeddings, activations = self._head.project_in(inputs).chunk(2, dim=-1)
        return ProjectedText(**vars(text) | {"activations": activations, "embeddings": embeddings})

    def loss(self, texts: Sequence[ProjectedText], chains: int) -> Tensor:
        """The summed loss of `chains` random chains in each text. The texts have one length and one prefix length."""
        batch = stack_texts(texts)
        start_weights = torch.where(batch.in_answer[:, 1:-DEPTH], 1.0, _PROMPT_WEIGHT)  # from position 1
        start_weights[:, : int(batch.prefix_length[0]) - 1] = 0
        starts = 1 + torch.multinomial(start_weights, min(chains, int(start_weights[0].count_nonzero())))
        shifts = _random_gaps(*batch.tokens.shape).to(starts.device)
        return torch.stack([step.loss for step in self.run(batch, starts, prune=True, shifts=shifts)]).sum()

    @torch.no_grad()
    def ranks(self, text: ProjectedText, stride: int) -> Tensor:
        """For chains that start in the text's answers: the true token's rank in each step's guess, [N, DEPTH]."""
        starts = torch.arange(1, len(text.tokens) - DEPTH, stride, device=text.tokens.device)
        starts = starts[text.in_answer[starts]]
        if not len(starts):
            return torch.zeros(0, DEPTH, dtype=torch.long)
        batch = stack_texts([text])
        ranks = []
        for step in self.run(batch, starts[None], prune=False):
            probabilities = self.probabilities(step.guess, batch.tokens)[0]
            of_true_token = probabilities.gather(1, text.tokens[step.positions + 1].T)
            ranks.append((probabilities >= of_true_token).sum(dim=1) - 1)
        return torch.stack(ranks, dim=1).cpu()

    def probabilities(self, guess: Guess, cached_tokens: Tensor) -> Tensor:
        """The probability of every token of the whole vocabulary, [B, N, vocabulary_size]."""
        drafted, copied = _joint_softmax(guess)
        total = drafted.new_zeros(*drafted.shape[:2], len(self._columns))
        total.index_copy_(-1, self._head.tokens, drafted[..., :-1])
        return total.scatter_add_(-1, cached_tokens[:, None].expand_as(copied), copied)

    def run(
        self, batch: ProjectedText, starts: Tensor, *, prune: bool, shifts: Tensor | None = None
    ) -> Iterator[ChainStep]:
        """Runs chains from `starts`, [B, N], and yields each step.

        With `prune`, half of the chains go on after each step: mostly those that a real draft would have continued.
        `shifts`, [B, L], is added to the tokens' rope positions.
        """
        reading, copying = (self._block_cache(parts, shifts) for parts in split_by_block(batch.caches.unbind(1)))
        slots = torch.arange(batch.tokens.shape[1], device=starts.device)
        rope_positions = slots.expand_as(batch.tokens) if shifts is None else slots + shifts
        state = _gather(batch.activations, starts - 1)
        for depth in range(DEPTH):
            positions = starts + depth
            angles = _gather(rope_positions, starts)[..., None, None] * self._frequencies
            is_visible = slots < starts[..., None]  # [B, N, L]
            place = Place(angles.cos(), angles.sin(), torch.where(is_visible, 0.0, MASKED)[:, None])
            inputs = torch.cat([_gather(batch.embeddings, positions), state], dim=-1)
            guess = self._head.step(inputs, place, [reading], [copying])
            loss, of_true_token = self._step_loss(guess, batch, positions, is_visible)
            yield ChainStep(guess, positions, loss)

            state = guess.hidden_states if self._round_trip is None else guess.hidden_states @ self._round_trip.T
            if prune:
                survivors = torch.multinomial(of_true_token + 1e-3, (starts.shape[1] + 1) // 2)
                starts = _gather(starts, survivors)
                state = _gather(state, survivors)

    def _block_cache(self, parts: Sequence[Tensor], shifts: Tensor | None) -> Cache:
        """Joins a block's parts, each [B, 2, kv_heads, L, head_size], and moves the keys to their shifted positions."""
        keys, values = torch.cat(list(parts), dim=2).unbind(1)
        if shifts is not None:
            angles = shifts[:, None, :, None] * self._frequencies
            keys = apply_rope(keys, angles.cos(), angles.sin())
        return Cache(keys, values.mT)

    def _step_loss(
        self, guess: Guess, batch: ProjectedText, positions: Tensor, is_visible: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the step's loss, and the head's probability of each true next token, [B, N].

        The loss is the cross-entropy against the teacher's top-k tokens, plus the error of the hidden states, less the
        probability of the teacher's likeliest token.
        """
        true_tokens = _gather(batch.tokens, positions + 1)
        tokens = torch.cat([_gather(batch.top_tokens, positions), true_tokens[..., None]], dim=-1)
        probabilities = self._probabilities_of(tokens, guess, torch.where(is_visible, batch.tokens[:, None], -1))
        targets = (_TEACHER_SHARPNESS * _gather(batch.top_logits, positions)).softmax(dim=-1)
        error = guess.hidden_states - _gather(batch.activations, positions)
        state_loss = nn.functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="sum") / error.shape[-1]
        log_likelihood = (targets * (probabilities[..., :-1] + 1e-9).log()).sum()
        acceptance = probabilities[..., 0].sum()
        loss = _STATE_LOSS_WEIGHT * state_loss - log_likelihood - _ACCEPTANCE_WEIGHT * acceptance
        return loss, probabilities[..., -1].detach()

    def _probabilities_of(self, tokens: Tensor, guess: Guess, visible_tokens: Tensor) -> Tensor:
        """The head's probability of `tokens`, [B, N, k]. `visible_tokens`, [B, N, L], has -1 in masked slots.

        A token that is neither in the draft vocabulary nor in a visible slot gets the probability of any other token.
        """
        drafted, copied = _joint_softmax(guess)
        is_in_slot = (tokens[..., None] == visible_tokens[:, :, None]).float()  # [B, N, k, L]
        columns = self._columns[tokens]
        is_only_copied = (columns == len(self._head.tokens)) & (is_in_slot.amax(dim=-1) > 0)
        return drafted.gather(-1, columns) * ~is_only_copied + (is_in_slot * copied[:, :, None]).sum(dim=-1)


def _random_gaps(texts: int, length: int) -> Tensor:
    """Position shifts that open a gap in some texts, so that the head meets distances longer than any of the texts."""
    gaps = torch.randint(_MAX_GAP, (texts, 1)) * (torch.rand(texts, 1) < _GAP_PROBABILITY)
    return gaps * (torch.arange(length) >= torch.randint(1, length // 2, (texts, 1)))


def _joint_softmax(guess: Guess) -> Sequence[Tensor]:
    """One softmax over `logits` and `copy_logits`, split into those two parts again."""
    probabilities = torch.cat([guess.logits, guess.copy_logits], dim=-1).softmax(dim=-1)
    return probabilities.split([guess.logits.shape[-1], guess.copy_logits.shape[-1]], dim=-1)


def _gather(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[b, indices[b]]` for each b."""
    return tensor[torch.arange(len(tensor), device=indices.device)[:, None], indices]


@dataclasses.dataclass(frozen=True)
class Score:
    """How well a head drafts held-out text."""

    ranks: Tensor  # [chains, DEPTH]: how many tokens the head put before the true one

    @property
    def acceptance(self) -> list[float]:
        """By depth: the share of the chains, right so far, that guess right again. It ends where no chain is left."""
        survivors = [len(self.ranks), *(self.ranks == 0).cumprod(dim=1).sum(dim=0).tolist()]
        return [after / before for before, after in itertools.pairwise(survivors) if before]

    @property
    def tokens_per_pass(self) -> float:
        """At width 4, with the best fixed shape of tree. A drafter shapes each tree anew, and does better."""
        paths: list[tuple[int, ...]] = [(0,), (1,), (2,), (0, 0), (0, 1), (1, 0), (0, 0, 0)]  # the ranks on the way
        hits = [int((self.ranks[:, : len(path)] == self.ranks.new_tensor(path)).all(dim=1).sum()) for path in paths]
        return 1 + sum(sorted(hits)[-3:]) / max(len(self.ranks), 1)


class Trainer:
    """The training loop. It saves its state to `state_file` as it goes, and resumes from that file if it exists."""

    def __init__(
        self,
        head: Head,
        model: MainModel,
        corpus: Corpus,
        state_file: Path,
        device: torch.device,
        learning_rate: float = NEW_HEAD_RATE,
    ) -> None:
        self._head = head.to(device)
        self._corpus = corpus
        self._state_file = state_file
        self._learning_rate = learning_rate
        self._chains = DraftChains(head, model)
        self._optimizer = Soap(head.named_parameters(), _WEIGHT_DECAY)
        cache = functools.lru_cache(_TOKENS_IN_MEMORY // max(entry.length for entry in corpus.training))
        self._load_text = cache(lambda entry: self._chains.project(read_text(entry, device)))
        self.seconds = 0.0  # of training, in this run and earlier ones
        if state_file.exists():
            saved = safetensors.torch.load_file(state_file)
            self.seconds = float(saved["seconds"])
            for name, tensor in self._state().items():
                tensor.copy_(saved[name])

    @property
    def steps(self) -> int:
        return self._optimizer.steps

    def run(self, seconds: float, on_step: Callable[[], None]) -> None:
        """Trains until another step would take `self.seconds` beyond `seconds`."""
        start = time.monotonic() - self.seconds
        saved_at = self.seconds
        step_seconds = 0.0
        while self.seconds + step_seconds < seconds:
            warmup = min((self.steps + 1) / _WARMUP_STEPS, 1)
            decay = min((1 - self.seconds / seconds) / _DECAY_SHARE, 1)
            self.step(warmup * decay)
            step_seconds = time.monotonic() - start - self.seconds
            self.seconds += step_seconds
            if self.seconds - saved_at > min(_SAVE_SECONDS, seconds / 5):
                self.save()
                saved_at = self.seconds
            on_step()

    def step(self, rate_factor: float) -> None:
        """One optimizer step. It is seeded by its number, so a resumed run takes the same steps."""
        rng = random.Random(self.steps)
        torch.manual_seed(self.steps)
        entries: list[Entry] = []
        while sum(entry.cost for entry in entries) < _CHAINS_PER_STEP * _TOKENS_PER_CHAIN:
            entries.append(rng.choice(self._corpus.training))
        for (length, prefix_length), group in itertools.groupby(sorted(entries, key=_TEXT_SHAPE), key=_TEXT_SHAPE):
            texts = [self._load_text(entry) for entry in group]
            loss = self._chains.loss(texts, (length - prefix_length) // _TOKENS_PER_CHAIN)
            (loss / _CHAINS_PER_STEP).backward()
        nn.utils.clip_grad_norm_(self._head.parameters(), 1.0, error_if_nonfinite=True)
        self._optimizer.step(self._learning_rate * rate_factor)

    def score(self) -> Score:
        """Scores the head on the held-out answers: those of an app's own traffic, if there are any."""
        entries = subsample(self._corpus.held_out_traffic or self._corpus.held_out, _SCORED_TOKENS)
        stride = 1 + sum(entry.new_tokens for entry in entries) // (2 * _SCORED_CHAINS)  # about half are answers
        ranks = [self._chains.ranks(self._load_text(entry), stride) for entry in entries]
        return Score(torch.cat([torch.zeros(0, DEPTH, dtype=torch.long), *ranks]))

    def save(self) -> None:
        state = {name: tensor.contiguous() for name, tensor in self._state().items()}
        with storage.replacing(self._state_file) as partial:
            partial.write_bytes(safetensors.torch.save(state | {"seconds": torch.tensor(self.seconds)}))

    def _state(self) -> dict[str, Tensor]:
        """The tensors that training changes, not copies of them. The head's buffers never change."""
        return {name: weight.detach() for name, weight in self._head.named_parameters()} | self._optimizer.state


class Soap:
    """The SOAP optimizer (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradient covariances.

    A head gets only about a thousand steps, and SOAP gets much further in those than Adam. So would torch's Muon, but
    it computes in bfloat16, which most CPUs emulate at a thirtieth of the speed.
    """

    def __init__(self, parameters: Iterable[tuple[str, nn.Parameter]], weight_decay: float) -> None:
        self._parameters = dict(parameters)
        self._weight_decay = weight_decay
        self.state: dict[str, Tensor] = {"steps": torch.zeros(())}  # flat, so that safetensors can store it
        for name, parameter in self._parameters.items():
            matrix = torch.atleast_2d(parameter.detach())
            self.state |= {f"{name}/{moment}": torch.zeros_like(matrix) for moment in ("mean", "square")}
            for side, size in zip(("left", "right"), matrix.shape, strict=True):
                self.state[f"{name}/{side}_covariance"] = matrix.new_zeros(size, size)
                self.state[f"{name}/{side}"] = torch.eye(size, device=matrix.device)  # its eigenbasis

    @property
    def steps(self) -> int:
        return int(self.state["steps"])

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Updates the parameters, and clears their gradients."""
        self.state["steps"] += 1
        steps = self.steps
        bias_correction = (1 - _BETA_2**steps) ** 0.5 / (1 - _BETA_1**steps)
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None
            gradient = torch.atleast_2d(parameter.grad)
            parameter.grad = None
            mean, square, left, right = (self.state[f"{name}/{part}"] for part in ("mean", "square", "left", "right"))
            rotated = left.T @ gradient @ right
            mean.lerp_(rotated, 1 - _BETA_1)
            square.lerp_(rotated.square_(), 1 - _BETA_2)
            update = left @ (mean / (square.sqrt() + 1e-10)) @ right.T
            parameter.mul_(1 - learning_rate * self._weight_decay)
            parameter.sub_(update.reshape(parameter.shape), alpha=learning_rate * bias_correction)

            self.state[f"{name}/left_covariance"].addmm_(gradient, gradient.T, beta=_BETA_2)
            self.state[f"{name}/right_covariance"].addmm_(gradient.T, gradient, beta=_BETA_2)
            if steps % _EIGENBASIS_STEPS == 0 or steps in (2, 8):
                self._update_bases(name, left, right, mean, square)

    def _update_bases(self, name: str, left: Tensor, right: Tensor, mean: Tensor, square: Tensor) -> None:
        """Recomputes a parameter's eigenbases, and rotates both of its moments into them, in place."""
        new_left, new_right = (_eigenbasis(self.state[f"{name}/{side}_covariance"]) for side in ("left", "right"))
        left_rotation = new_left.T @ left
        right_rotation = right.T @ new_right
        mean.copy_(left_rotation @ mean @ right_rotation)
        square.copy_(left_rotation.square() @ square @ right_rotation.square())
        left.copy_(new_left)
        right.copy_(new_right)


def _eigenbasis(covariance: Tensor) -> Tensor:
    scaled = covariance / covariance.diagonal().mean().clamp(min=1e-30)
    return torch.linalg.eigh(scaled + 1e-4 * torch.eye(len(scaled), device=scaled.device)).eigenvectors
