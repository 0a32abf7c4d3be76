"""Saves a model of a real family with random weights, and another model's tokenizer.

Runs in vLLM's environment. Arguments: the folder, the tokenizer's id and revision, and the config.
"""

import json
import sys

import transformers

folder, source, revision, settings = sys.argv[1:]
settings = json.loads(settings)
tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision)
tokenizer.add_tokens(settings.pop("tokens"))
tokenizer.chat_template = settings.pop("template") + tokenizer.chat_template
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8192}
config = transformers.AutoConfig.for_model(**sizes | settings, vocab_size=len(tokenizer))
transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
tokenizer.save_pretrained(folder)
