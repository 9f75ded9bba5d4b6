"""The puppet as vLLM's worker. It obeys grammars and bans, ignores other sampling options, and gives no logprobs."""

import itertools
from dataclasses import dataclass

import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import worker_base

from .reply import Puppet, Reply

BAN = -100  # the `logit_bias` that rules a token out


@dataclass
class Sequence:
    reply: Reply
    tokens_per_step: int
    banned: set
    unread: int  # tokens that the scheduler has yet to pass through the model


def is_allowed(token, mask):
    """Reads a token's bit in a grammar's mask, which is an array of 32-bit words."""
    return mask is None or bool(int(mask[token // 32]) >> (token % 32) & 1)


class Worker(worker_base.WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        self.sequences = {}

    def load_model(self, **_):
        self.puppet = Puppet(self.model_config.model)

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def compile_or_warm_up_model(self):
        return worker_base.CompilationTimes(0.0, 0.0)

    def _nothing(self, *args, **kwargs):
        return None

    initialize_from_config = reset_encoder_cache = probe_forward = _nothing

    def execute_model(self, step):
        for request_id in step.finished_req_ids:
            self.sequences.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            self.sequences[request.req_id] = self._begin(self._prompt_ids(request), request.sampling_params)
        for request_id, count in step.num_scheduled_tokens.items():
            self.sequences[request_id].unread -= count
        self.batch = list(step.num_scheduled_tokens)
        return None if self.batch else self._output([])

    def sample_tokens(self, grammar):
        self.puppet.pause()
        masks = {}
        if grammar:
            masks = dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=False))
        tokens = [self._step(self.sequences[request_id], masks.get(request_id)) for request_id in self.batch]
        return self._output(tokens)

    def _prompt_ids(self, request):
        return request.prefill_token_ids

    def _output(self, tokens):
        return ModelRunnerOutput(req_ids=self.batch, sampled_token_ids=tokens)

    def _begin(self, prompt_ids, params):
        reply = Reply(self.puppet, prompt_ids)
        tokens_per_step = 1 if params.structured_outputs else reply.stride  # a grammar's mask holds for one token
        banned = {token for token, bias in (params.logit_bias or {}).items() if bias <= BAN}
        return Sequence(reply, tokens_per_step, banned, len(prompt_ids))

    def _step(self, sequence, mask):
        if sequence.unread > 0:
            return []
        tokens = []
        while len(tokens) < sequence.tokens_per_step and not (tokens and tokens[-1] in self.puppet.end_ids):
            candidates = itertools.chain(sequence.reply.choices(), range(len(self.puppet.pieces)))
            tokens.append(next(each for each in candidates if each not in sequence.banned and is_allowed(each, mask)))
            sequence.reply.add(tokens[-1])
        sequence.unread += len(tokens)
        return tokens


class OldWorker(Worker):
    """The same worker, with the interface that vLLM 0.12 expects."""

    def get_kv_cache_spec(self):
        return {}

    compile_or_warm_up_model = initialize_cache = Worker._nothing

    def _prompt_ids(self, request):
        return request.prompt_token_ids

    def _output(self, tokens):
        return ModelRunnerOutput(
            req_ids=self.batch,
            req_id_to_index={request_id: index for index, request_id in enumerate(self.batch)},
            sampled_token_ids=tokens,
            logprobs=None,
            prompt_logprobs_dict={},
            pooler_output=[],
        )
