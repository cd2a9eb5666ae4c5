"""Write a tiny GPT-2 with seeded weights and a byte-level tokenizer: `python tiny_gpt2.py FOLDER`."""

import sys

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
GPT2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[]).save_pretrained(
    sys.argv[1]
)
torch.manual_seed(0)
config = GPT2Config(
    vocab_size=len(tokens), n_positions=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
GPT2LMHeadModel(config).save_pretrained(sys.argv[1])
