"""Megatron's GPTModel, built from a model's shape, for packed rows."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from tp.device.kernels import to_device
from tp.extend.blocks import Attention, Rotary
from tp.extend.family import ModelShape
from tp.models.layout import Layout
from tp.trainer.config import MegatronConfig
from tp.trainer.context import LayerContext
from tp.trainer.context_parallel import at_all_targets
from tp.trainer.expert_load import ExpertLoad
from tp.trainer.layers import DecoderLayer, NormModule, empty
from tp.trainer.logprobs import TopK, Vocabulary
from tp.trainer.packing import Pack


def megatron_config(model: ModelShape, layout: Layout, dtype: torch.dtype, options: MegatronConfig) -> Any:
    stages = [["decoder"] * count for count in layout.stage_layers(model.layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    # The blocks have their own sizes. Megatron gets these to check the layout by, and to know that there are experts.
    sizes = {"num_attention_heads": layout.tp}
    if attention := model.attention:
        sizes = {"num_attention_heads": attention.heads, "num_query_groups": attention.kv_heads}
    if experts := model.experts:
        sizes |= {"num_moe_experts": experts.count, "moe_ffn_hidden_size": experts.ffn}
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        add_bias_linear=False,
        hidden_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        pipeline_model_parallel_layout=stages if layout.pp > 1 else None,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=1,
        sequence_parallel=layout.tp > 1 and (options.sequence_parallel or model.experts is not None),
        # It marks the weight that it saved, of which a recomputed layer has only a copy.
        gradient_accumulation_fusion=not options.activation_checkpointing,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        calculate_per_token_loss=True,  # Megatron then adds gradients up, and leaves the loss normaliser to the trainer
        moe_router_dtype="fp32",  # as tp's router has it; Megatron warns of any other
        **sizes,
    )


class Model(GPTModel):
    """This rank's stage, with weights that are still to be loaded."""

    def __init__(self, shape: ModelShape, layout: Layout, dtype: torch.dtype, options: MegatronConfig) -> None:
        stage = parallel_state.get_pipeline_model_parallel_rank()
        counts = layout.stage_layers(shape.layers)
        first = sum(counts[:stage])
        recompute = options.activation_checkpointing
        layers = [
            ModuleSpec(
                DecoderLayer, params={"spec": shape.layer_specs[number], "number": number, "recompute": recompute}
            )
            for number in range(first, first + counts[stage])
        ]
        final_norm = ModuleSpec(NormModule, params={"block": shape.final_norm})
        share = -(-shape.vocab // layout.tp)
        super().__init__(
            megatron_config(shape, layout, dtype, options),
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=final_norm),
            vocab_size=share * layout.tp,
            max_sequence_length=shape.max_positions,
            pre_process=stage == 0,
            post_process=stage == layout.pp - 1,
            share_embeddings_and_output_weights=shape.tied,
            position_embedding_type="none",  # GPTModel's RoPE counts along the row, which a shared prompt breaks
        )
        self.token_ids = range(shape.vocab)[parallel_state.get_tensor_model_parallel_rank() * share :][:share]
        self.embedding_scale = shape.embedding_scale
        self.logit_cap = shape.logit_cap
        self.frequencies = {block.rotary: _frequencies(block.rotary) for block in shape.blocks(Attention)}
        self.scalar_head: torch.nn.Parameter | None = None
        if shape.head == "scalar" and self.post_process:
            del self.output_layer
            self.scalar_head = empty(self.config, 1, shape.hidden)
        if shape.vision:
            for layer in self.decoder.layers:
                layer.register_forward_hook(self._after_layer, with_kwargs=True)

    def forward(
        self, pack: Pack, temperature: float, chunk: int, top_k: TopK | None = None, load: ExpertLoad | None = None
    ) -> Any:
        """Activations for the next stage or, on the last, the head's outputs at the pack's targets.

        Those are log-probs and entropies, or the likeliest ids and their log-probs, or the values of a scalar head.
        """
        angles = {rotary: self._angles(rotary, pack) for rotary in self.frequencies}
        hidden = self.embedding(pack.ids[None, pack.stretch], None) if self.pre_process else None
        if hidden is not None and self.embedding_scale != 1:
            hidden = hidden * torch.tensor(self.embedding_scale, dtype=hidden.dtype)  # rounded first, as vLLM does
        if hidden is not None and pack.media:
            hidden = self._with_images(hidden, pack, 0)
        hidden = self.decoder(hidden, attention_mask=LayerContext(pack, angles, load))
        if not self.post_process:
            return hidden
        outputs = self._head(hidden, pack, temperature, chunk, top_k)
        return tuple(at_all_targets(output, pack) for output in outputs)

    def _head(self, hidden: Tensor, pack: Pack, temperature: float, chunk: int, top_k: TopK | None) -> Any:
        """At this CP rank's own targets."""
        if self.scalar_head is not None:
            return (self._values(hidden, pack, self.scalar_head),)
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)[pack.predictors, 0]
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden[pack.predictors, 0])
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        vocabulary = Vocabulary(self.token_ids, self.pg_collection.tp, temperature, chunk, self.logit_cap)
        if top_k:
            return vocabulary.top_k(hidden, weight, top_k)
        targets = pack.targets if pack.own_targets is None else pack.targets[pack.own_targets]
        return vocabulary.logprobs(hidden, weight, targets)

    def _angles(self, rotary: Rotary, pack: Pack) -> tuple[Tensor, Tensor]:
        positions = pack.positions[pack.stretch, None]
        if rotary.axes and pack.media and pack.media.coordinates is not None:
            positions = pack.media.coordinates[pack.stretch, list(rotary.axes)]
        frequencies, magnitude = self.frequencies[rotary]
        angles = positions[:, None] * to_device(frequencies, pack.ids.device)
        dtype = self.config.params_dtype
        return (angles.cos() * magnitude).to(dtype), (angles.sin() * magnitude).to(dtype)

    def _values(self, hidden: Tensor, pack: Pack, head: Tensor) -> Tensor:
        """In float32. Every TP rank computes all of them, so each has the whole gradient."""
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        return hidden[pack.predictors, 0].float() @ head[0].float()

    def _after_layer(self, layer: Any, _: Any, inputs: dict[str, Any], output: tuple[Tensor, Any]) -> Any:
        pack = inputs["attention_mask"].pack
        if pack.media and layer.layer_number < len(pack.media.features):
            return self._with_images(output[0], pack, layer.layer_number), output[1]
        return output

    def _with_images(self, hidden: Tensor, pack: Pack, level: int) -> Tensor:
        assert pack.media
        places = pack.media.places
        features = pack.media.features[level, :, None].to(hidden.dtype)
        if len(hidden) < len(pack.ids):  # this rank has one stretch of the row
            places = places - pack.stretch.start
            if self.config.sequence_parallel:
                places = places - self.pg_collection.tp.rank() * len(hidden)
            mine = (places >= 0) & (places < len(hidden))
            places = places[mine]
            features = features[mine]
        return hidden.index_add(0, places, features) if level else hidden.index_copy(0, places, features)


def _frequencies(rotary: Rotary) -> tuple[Tensor, float]:
    """Each pair's angle for one position, and the factor on cosine and sine."""
    rope = rotary.parameters
    kind = rope["rope_type"]
    if kind == "default":
        dims = int(rotary.head_dim * rope.get("partial_rotary_factor", 1))
        return 1 / rope["rope_theta"] ** (torch.arange(0, dims, 2) / dims), 1.0

    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    options = {"head_dim": rotary.head_dim, "max_position_embeddings": rotary.max_positions}
    scaled: tuple[Tensor, float] = ROPE_INIT_FUNCTIONS[kind](LlamaConfig(rope_parameters=dict(rope), **options))
    return scaled
