# The published models that minidl ships networks for.
# CatalogEntry (catalog.py) documents the keys, and ConversionRule (tensors.py) the rules under `tensors`.
timm/resnet18.a1_in1k:
  config: resnet18
  family: {architecture: resnet18}
  architecture: &timm {model_args: {}, global_pool: avg, crop_mode: center}
  fine_tuned_layer_count: 3
  feature_levels:
    - {layer: bn1, channels: 64, reduction: 2}
    - {layer: layer1, channels: 64, reduction: 4}
    - {layer: layer2, channels: 128, reduction: 8}
    - {layer: layer3, channels: 256, reduction: 16}
    - {layer: layer4, channels: 512, reduction: 32}

timm/resnet50.a1_in1k:
  config: resnet50
  family: {architecture: resnet50}
  architecture: *timm
  fine_tuned_layer_count: 3
  feature_levels:
    - {layer: bn1, channels: 64, reduction: 2}
    - {layer: layer1, channels: 256, reduction: 4}
    - {layer: layer2, channels: 512, reduction: 8}
    - {layer: layer3, channels: 1024, reduction: 16}
    - {layer: layer4, channels: 2048, reduction: 32}

facebook/dinov2-small:
  config: dinov2_small
  family: {model_type: dinov2}
  architecture:
    hidden_size: 384
    num_hidden_layers: 12
    num_attention_heads: 6
    patch_size: 14
    hidden_act: gelu
    layer_norm_eps: 1e-6
    use_swiglu_ffn: false
  patch_size: 14
  feature_levels:
    - {layer: norm, channels: 384, reduction: 14, block: patch_image}
  tensors:
    patches.*: embeddings.patch_embeddings.projection.*
    class_token.weight: embeddings.cls_token
    position.weight: {concatenate: embeddings.position_embeddings, resize_grid_to: patches}
    blocks.*.norm1.*: encoder.layer.*.norm1.*
    blocks.*.attention.in_proj_*:
      - encoder.layer.*.attention.attention.query.*
      - encoder.layer.*.attention.attention.key.*
      - encoder.layer.*.attention.attention.value.*
    blocks.*.attention.out_proj.*: encoder.layer.*.attention.output.dense.*
    blocks.*.scale*.weight: encoder.layer.*.layer_scale*.lambda1
    blocks.*.norm2.*: encoder.layer.*.norm2.*
    blocks.*.fc*: encoder.layer.*.mlp.fc*
    norm.*: layernorm.*

sentence-transformers/all-MiniLM-L6-v2:
  config: minilm
  family: {model_type: bert}
  tokenizer: tokenizer.json
  architecture:
    vocab_size: 30522
    hidden_size: 384
    num_hidden_layers: 6
    num_attention_heads: 12
    hidden_act: gelu
    layer_norm_eps: 1e-12
    position_embedding_type: absolute
    is_decoder: false
  tensors: &bert
    embedding.weight: embeddings.word_embeddings.weight
    # Every token is in the first segment, so that segment's embedding is folded into the position embedding.
    position.weight:
      concatenate: embeddings.position_embeddings.weight
      truncate_rows: true
      add_first_row_of: embeddings.token_type_embeddings.weight
    norm.*: embeddings.LayerNorm.*
    blocks.*.attention.in_proj_*:
      - encoder.layer.*.attention.self.query.*
      - encoder.layer.*.attention.self.key.*
      - encoder.layer.*.attention.self.value.*
    blocks.*.attention.out_proj.*: encoder.layer.*.attention.output.dense.*
    blocks.*.norm1.*: encoder.layer.*.attention.output.LayerNorm.*
    blocks.*.fc1.*: encoder.layer.*.intermediate.dense.*
    blocks.*.fc2.*: encoder.layer.*.output.dense.*
    blocks.*.norm2.*: encoder.layer.*.output.LayerNorm.*

sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2:
  config: minilm
  layer_options:
    text: {token_conf: {vocabulary: 250037, length: 128}}
    blocks: {repeat: 12}
  family: {model_type: bert}
  tokenizer: tokenizer.json
  architecture:
    vocab_size: 250037
    hidden_size: 384
    num_hidden_layers: 12
    num_attention_heads: 12
    hidden_act: gelu
    layer_norm_eps: 1e-12
    position_embedding_type: absolute
    is_decoder: false
  tensors: *bert
