"""Runs the layers of a BERT or a DeBERTa on the real tokens alone, with the padding taken out."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import BertModel, DebertaV2ForSequenceClassification
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as EncoderOutput


def pack(model: Any) -> None:
    """Gives a Hugging Face model a faster encoder with the same results. Any other kind of model is left as it is."""
    if type(model) is BertModel and _is_plain_bert(model.config):
        model.add_module("encoder", PackedBert(model.encoder))
    elif type(model) is DebertaV2ForSequenceClassification and _is_plain_deberta(model.deberta.encoder):
        model.deberta.add_module("encoder", PackedDeberta(model.deberta.encoder))


def _is_plain_bert(config: Any) -> bool:
    return config._attn_implementation == "sdpa" and not (config.is_decoder or config.output_hidden_states)


def _is_plain_deberta(encoder: Any) -> bool:
    attention = encoder.layer[0].attention.self
    both_ways = attention.relative_attention and {"c2p", "p2c"} <= set(attention.pos_att_type)
    return bool(both_ways and attention.share_att_key and len(encoder.layer) > 1)


class PackedBert(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.layer = encoder.layer

    def forward(self, padded: Tensor, attention_mask: Tensor | None, **_: Any) -> EncoderOutput:
        # The mask is [batch, 1, length, length], or None if no row is padded.
        real = torch.ones_like(padded[..., 0], dtype=torch.bool) if attention_mask is None else attention_mask[:, 0, 0]
        hidden = padded[real]  # [tokens, width]
        for layer in self.layer:
            attention = layer.attention.self
            query = _heads(attention.query(hidden), real, attention)
            key = _heads(attention.key(hidden), real, attention)
            value = _heads(attention.value(hidden), real, attention)
            context = scaled_dot_product_attention(query, key, value, attention_mask)
            hidden = _after_attention(layer, context, hidden, real)
        last: Any = _pad(hidden, real)
        return EncoderOutput(last)


class PackedDeberta(nn.Module):
    """Returns the first token's state alone, which is all that a classifier reads."""

    @torch.no_grad()
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder
        # transformers projects all relative positions again for every batch.
        positions = encoder.get_rel_embedding()
        attentions = [layer.attention.self for layer in encoder.layer]
        self.position_queries = nn.Buffer(torch.stack([each.query_proj(positions) for each in attentions]))
        self.position_keys = nn.Buffer(torch.stack([each.key_proj(positions) for each in attentions]))

    def forward(self, padded: Tensor, attention_mask: Tensor, **_: Any) -> EncoderOutput:
        real = attention_mask.bool()  # [batch, length]
        queried = real
        hidden = padded[real]  # [tokens, width]
        span = self.position_keys.shape[1] // 2
        relative = self.encoder.get_rel_pos(padded)[0]  # [queries, keys]
        positions = (relative + span).clamp(0, 2 * span - 1)
        reached, index = positions.unique(return_inverse=True)  # n tokens reach fewer than 2n of the positions
        for number, layer in enumerate(self.encoder.layer):
            attention = layer.attention.self
            key = _heads(attention.key_proj(hidden), real, attention)
            value = _heads(attention.value_proj(hidden), real, attention)
            if layer is self.encoder.layer[-1]:  # only each row's first token needs a query
                hidden = _pad(hidden, real)[:, 0]  # [batch, width]
                queried = torch.ones_like(real[:, :1])
                index = index[:1]
            query = _heads(attention.query_proj(hidden), queried, attention)

            scale = (3 * query.shape[-1]) ** -0.5  # a score has three terms
            position_query = self.position_queries[number, reached]  # [positions reached, width]
            position_key = self.position_keys[number, reached]
            bias = scale * _position_scores(query, key, position_query, position_key, index)
            bias.masked_fill_(~real[:, None, None], -torch.inf)
            context = scaled_dot_product_attention(query, key, value, bias, scale=scale)
            hidden = _after_attention(layer, context, hidden, queried)
            if number == 0 and self.encoder.conv:
                hidden = self.encoder.conv(padded, _pad(hidden, real), attention_mask)[real]
        first: Any = hidden[:, None]
        return EncoderOutput(first, hidden_states=(first,))


def _position_scores(query: Tensor, key: Tensor, position_query: Tensor, position_key: Tensor, index: Tensor) -> Tensor:
    """DeBERTa's content-to-position and position-to-content terms, as [batch, heads, queries, keys]."""
    batch, heads, _, width = query.shape
    index = index.expand(batch, heads, -1, -1)
    to_position = torch.einsum("bhqd,phd->bhqp", query, position_key.view(-1, heads, width))
    from_position = torch.einsum("phd,bhkd->bhpk", position_query.view(-1, heads, width), key)
    return to_position.gather(3, index) + from_position.gather(2, index)


def _pad(packed: Tensor, real: Tensor) -> Tensor:
    """From [tokens, width] to [batch, length, width]."""
    return packed.new_zeros(*real.shape, packed.shape[-1]).index_put_((real,), packed)


def _heads(packed: Tensor, real: Tensor, attention: Any) -> Tensor:
    """From [tokens, width] to [batch, heads, length, head width]."""
    return _pad(packed, real).view(*real.shape, attention.num_attention_heads, -1).transpose(1, 2)


def _after_attention(layer: Any, context: Tensor, hidden: Tensor, real: Tensor) -> Tensor:
    packed = context.transpose(1, 2)[real].flatten(1)  # [tokens, width]
    attended = layer.attention.output(packed, hidden)
    output: Tensor = layer.output(layer.intermediate(attended), attended)
    return output
