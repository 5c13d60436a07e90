"""Megatron's GPTModel, built from a model's shape, for packed rows."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from tp.extend.family import ModelShape
from tp.models.layout import Layout
from tp.trainer.batch import Media
from tp.trainer.config import MegatronConfig
from tp.trainer.experts import MixtureOfExperts
from tp.trainer.layers import Attention, DeltaNet, LayerContext, Norm, RecomputedLayer, SwiGlu
from tp.trainer.logprobs import Vocabulary
from tp.trainer.packing import Pack


def megatron_config(model: ModelShape, layout: Layout, dtype: torch.dtype, options: MegatronConfig) -> Any:
    stages = [["decoder"] * count for count in layout.stage_layers(model.layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    experts = model.experts and {
        "num_moe_experts": model.experts.count,
        "moe_router_topk": model.experts.active,
        "moe_ffn_hidden_size": model.experts.ffn,
        "moe_router_pre_softmax": not model.experts.renormalize,
        "moe_router_dtype": "fp32",  # as tp's router has it; Megatron warns of any other
    }
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        layernorm_zero_centered_gamma=model.zero_centred_norms,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        use_te_activation_func=True,  # which has the MLP build the one in its spec
        hidden_dropout=0.0,
        attention_dropout=0.0,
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
        **experts or {},
    )


class Model(GPTModel):
    """This rank's stage, with weights that are still to be loaded."""

    def __init__(self, shape: ModelShape, layout: Layout, dtype: torch.dtype, options: MegatronConfig) -> None:
        stage, counts = parallel_state.get_pipeline_model_parallel_rank(), layout.stage_layers(shape.layers)
        first = sum(counts[:stage])
        layers = [_layer(shape, first + i, options.activation_checkpointing) for i in range(counts[stage])]
        share = -(-shape.vocab // layout.tp)
        super().__init__(
            megatron_config(shape, layout, dtype, options),
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=Norm),
            vocab_size=share * layout.tp,
            max_sequence_length=shape.max_positions,
            pre_process=stage == 0,
            post_process=stage == layout.pp - 1,
            share_embeddings_and_output_weights=shape.tied,
            position_embedding_type="none",  # GPTModel's RoPE counts along the row, which a shared prompt breaks
        )
        self.token_ids = range(shape.vocab)[parallel_state.get_tensor_model_parallel_rank() * share :][:share]
        self.frequencies, self.magnitude = _rotary(shape)
        self.axes = list(shape.rope_axes)
        for layer in self.decoder.layers if shape.vision else ():
            layer.register_forward_hook(self._after_layer, with_kwargs=True)

    def forward(self, pack: Pack, temperature: float, chunk: int) -> Any:
        """Activations for the next stage or, on the last, the log-probs and entropies of the pack's targets."""
        positions = pack.positions[:, None]
        if self.axes and pack.media and pack.media.coordinates is not None:
            positions = pack.media.coordinates[:, self.axes]
        angles = positions[:, None] * self.frequencies.to(pack.ids.device)
        cos, sin = ((wave * self.magnitude).to(self.config.params_dtype) for wave in (angles.cos(), angles.sin()))
        hidden = self.embedding(pack.ids[None], None) if self.pre_process else None
        if hidden is not None and pack.media:
            hidden = self._with_images(hidden, pack.media, 0)
        hidden = self.decoder(hidden, attention_mask=LayerContext(pack, cos, sin))
        if not self.post_process:
            return hidden
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)[pack.predictors, 0]
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden[pack.predictors, 0])
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        return Vocabulary(self.token_ids, self.pg_collection.tp, temperature, chunk).logprobs(
            hidden, weight, pack.targets
        )

    def _after_layer(self, layer: Any, _: Any, inputs: dict[str, Any], output: tuple[Tensor, Any]) -> Any:
        media = inputs["attention_mask"].pack.media
        if media and layer.layer_number < len(media.features):
            return self._with_images(output[0], media, layer.layer_number), output[1]
        return output

    def _with_images(self, hidden: Tensor, media: Media, level: int) -> Tensor:
        places, features = media.places, media.features[level, :, None].to(hidden.dtype)
        if self.config.sequence_parallel:  # this rank has one stretch of the row
            places = places - self.pg_collection.tp.rank() * len(hidden)
            mine = (places >= 0) & (places < len(hidden))
            places, features = places[mine], features[mine]
        return hidden.index_add(0, places, features) if level else hidden.index_copy(0, places, features)


def _layer(shape: ModelShape, number: int, recompute: bool) -> Any:
    linears = MLPSubmodules(
        linear_fc1=tensor_parallel.ColumnParallelLinear,
        activation_func=SwiGlu,
        linear_fc2=tensor_parallel.RowParallelLinear,
    )
    parts = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=ModuleSpec(DeltaNet if shape.is_recurrent(number) else Attention, params={"model": shape}),
        self_attn_bda=_residual,
        pre_mlp_layernorm=Norm,
        mlp=MixtureOfExperts if shape.experts else ModuleSpec(MLP, submodules=linears),
        mlp_bda=_residual,
    )
    return ModuleSpec(RecomputedLayer if recompute else TransformerLayer, submodules=parts)


def _residual(training: bool, fused: bool) -> Any:
    """Megatron's bias, dropout and add, for a model that has neither of the first two."""
    return lambda output, residual, dropout: residual + output[0]


def _rotary(shape: ModelShape) -> tuple[Tensor, float]:
    """Each pair's angle for one position, and the factor on cosine and sine."""
    if (kind := shape.rope["rope_type"]) == "default":
        dims = int(shape.head_dim * shape.rope.get("partial_rotary_factor", 1))
        return 1 / shape.rope["rope_theta"] ** (torch.arange(0, dims, 2) / dims), 1.0

    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    options = {"head_dim": shape.head_dim, "max_position_embeddings": shape.max_positions}
    scaled: tuple[Tensor, float] = ROPE_INIT_FUNCTIONS[kind](LlamaConfig(rope_parameters=dict(shape.rope), **options))
    return scaled
