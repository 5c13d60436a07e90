"""Bytes for each token that one layer keeps for the backward pass. It follows tp/trainer/layers.py tensor by tensor."""

from dataclasses import dataclass

from tp.extend.family import ExpertShape, ModelShape
from tp.plan.choice import Choice


def crowding(experts: ExpertShape, ep: int) -> float:
    """An allowance for the busiest rank's tokens over the mean, which grows as each rank has fewer experts."""
    return float(1 + 0.5 * ((ep - 1) / experts.count) ** 0.5)


@dataclass(frozen=True)
class Activations:
    shape: ModelShape
    choice: Choice
    width: int
    gpu: bool
    frozen: bool
    """Whether only an adapter is trained."""
    dropout: bool = False
    """Whether that adapter drops some of its inputs."""

    @property
    def between(self) -> float:
        """What passes from layer to layer, which is all that a recomputed layer keeps."""
        return self.shape.hidden * self.width / self._token_sharers

    def layer(self, recurrent: bool) -> float:
        norms = 2 * self._norm(self.shape.hidden / self._token_sharers)
        mixer = self._delta_net() if recurrent else self._attention()
        feed_forward = self._experts() if self.shape.experts else self._feed_forward()
        return norms + 2 * self.between + mixer + feed_forward + self._dropped()

    @property
    def gathered(self) -> float:
        """Under sequence parallelism, Megatron's buffer for all ranks' tokens. It stays for the whole step."""
        return self.shape.hidden * self.width * (self._token_sharers > 1)

    @property
    def backward(self) -> float:
        """What exists for a moment beside those: the gradients of a layer's widest part, or an adapter's output."""
        model = self.shape
        if model.experts:
            widest = self._copies * (model.hidden + 2 * model.experts.ffn)
        else:
            widest = (3 if self.frozen else 2) * model.ffn / self.choice.tp
        return (widest + model.hidden) * self.width + 2 * self.between

    @property
    def _token_sharers(self) -> int:
        return self.choice.tp if self.choice.sequence_parallel or self.shape.experts else 1

    def _norm(self, size: float) -> float:
        """A GPU's fused kernel keeps its input. A CPU does in float32, and the normalised values to train it."""
        if self.gpu:
            return size * (4 if self.shape.zero_centred_norms else self.width)
        return size * (4 if self.frozen else 8)

    def _attention(self) -> float:
        model, tp = self.shape, self.choice.tp
        query, key = model.heads * model.head_dim / tp, max(1, model.kv_heads / tp) * model.head_dim
        # The values are a view, which keeps the whole projection. Ranks that share a head have gathered all of it.
        heads = model.heads * (1 + model.gated_attention) + 2 * model.kv_heads
        projected = heads * model.head_dim / (tp if tp <= model.kv_heads else 1)
        outputs = query * (1 + (not self.gpu) + 2 * model.gated_attention)
        return (projected + query + key + outputs) * self.width + self._norm(query + key) * model.qk_norm

    def _delta_net(self) -> float:
        net, tp = self.shape.delta_net, self.choice.tp
        assert net is not None
        values, repeated = net.value_heads * net.value_dim / tp, net.value_heads * net.key_dim / tp
        mixed = 2 * net.key_heads * net.key_dim / tp + values
        convolution = (mixed + values) * self.width + (net.kernel - 1) * mixed * self.width + 4 * mixed
        chunks = 64 * net.value_heads / tp
        if self.gpu:
            rule = (mixed + 2 * repeated + chunks) * self.width
        else:  # transformers' reference, in float32, with a state for each chunk of 64 tokens
            rule = 4 * (8 * repeated + 4 * values + 6 * chunks + values * net.key_dim / 64)
        return convolution + rule + values * (8 + 2 * self.width) + self._norm(values)

    def _dropped(self) -> float:
        """A mask and a thinned copy of the input of each linear layer, as if all were adapted."""
        if not self.dropout:
            return 0
        model = self.shape
        inputs = model.hidden / self._token_sharers + model.heads * model.head_dim / self.choice.tp
        if not model.experts:
            inputs += model.hidden / self._token_sharers + model.ffn / self.choice.tp
        return inputs * (1 + self.width)

    def _feed_forward(self) -> float:
        """Gate, up, and their product."""
        return 3 * self.shape.ffn / self.choice.tp * self.width

    def _experts(self) -> float:
        """The router's probabilities and orders, and for each copy of a token its input, gate, up and their product."""
        model, experts = self.shape, self.shape.experts
        assert experts is not None
        routing = 4 * experts.count + 32 * experts.active
        return routing / self._token_sharers + self._copies * ((model.hidden + 3 * experts.ffn) * self.width + 20)

    @property
    def _copies(self) -> float:
        """How many copies the busiest rank's experts take, for each token of the micro-batch."""
        experts = self.shape.experts
        assert experts is not None
        return experts.active * crowding(experts, self.choice.ep) / self._token_sharers
