"""How release 0.2.0 wrote the `.pt` files beside this one. Never write them again."""

from pathlib import Path

import torch
import transformers

import headwise.transformers

torch.manual_seed(0)
sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
sizes |= {"max_position_embeddings": 16, "initializer_range": 0.5, "pad_token_id": 0, "use_cache": False}
mask = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 0]])
inputs = {"input_ids": torch.randint(3, 16, mask.shape) * mask, "attention_mask": mask}
bert, llama = transformers.BertConfig, transformers.LlamaConfig
unpad = headwise.transformers.unpad
models = {
    "unpadded_encoder": unpad(transformers.BertModel(bert(**sizes))),
    "unpadded_classifier": unpad(transformers.BertForSequenceClassification(bert(**sizes))),
    "unpadded_decoder": unpad(transformers.LlamaForCausalLM(llama(**sizes))),
    "switched": transformers.AutoModel.from_config(llama(**sizes), attn_implementation="headwise"),
}
with torch.no_grad():
    for name, model in models.items():
        output = model.eval()(**inputs)[0]
        torch.save({"model": model, "inputs": inputs, "output": output}, Path(__file__).with_name(f"{name}.pt"))
