"""The puppet as an SGLang model. It gives logits, so SGLang's own sampler and grammars run.

It needs --disable-radix-cache, since it must see each prompt whole.
"""

import os

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from tests.engines.puppet.reply import Puppet, Reply

UNSCRIPTED_LOGIT = -1000.0
LOGIT_GAP = 30.0  # between one choice and the next: too wide for sampling to cross, and less than a ban of -100


class LlamaForCausalLM(torch.nn.Module):
    def __init__(self, config, quant_config=None, prefix=""):
        super().__init__()
        self.config = config
        self.puppet = Puppet(os.environ["PUPPET_FOLDER"])
        self.prompts, self.replies = {}, {}  # by the request's slot in SGLang's pool

    def load_weights(self, weights):
        pass

    def forward(self, input_ids, positions, forward_batch, **_):
        self.puppet.pause()
        slots = forward_batch.req_pool_indices.tolist()
        if forward_batch.forward_mode.is_extend():
            sizes = forward_batch.extend_seq_lens.tolist()
            for slot, ids, places in zip(slots, input_ids.split(sizes), positions.split(sizes), strict=True):
                # A long prompt comes in several parts.
                self.prompts[slot] = self.prompts.get(slot, [])[: int(places[0])] + ids.tolist()
                self.replies[slot] = Reply(self.puppet, self.prompts[slot])
        else:
            for slot, token in zip(slots, input_ids.tolist(), strict=True):
                self.replies[slot].add(token)
        logits = torch.full((len(slots), self.config.vocab_size), UNSCRIPTED_LOGIT)
        for row, slot in enumerate(slots):
            for rank, token in enumerate(self.replies[slot].choices()):
                logits[row, token] = -LOGIT_GAP * rank
        return LogitsProcessorOutput(next_token_logits=logits)


EntryClass = LlamaForCausalLM
