"""One transformers forward pass per request and step. Honours temperature, top_k, seed,
logit_bias, logprobs and grammars; ignores other sampling options."""

from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

TOP = 20  # vLLM's default --max-logprobs; the front end trims to what was asked for


@dataclass
class Sequence:
    params: SamplingParams
    rng: torch.Generator
    pending: list
    cache: object = None


class Worker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        self.sequences = {}

    def load_model(self, **_):
        self.model = AutoModelForCausalLM.from_pretrained(self.model_config.model, dtype=torch.float32)

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return {}  # transformers keeps the cache, so the scheduler has no blocks to manage

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def _nothing(self, *args, **kwargs):
        return None

    initialize_from_config = reset_encoder_cache = probe_forward = _nothing

    def execute_model(self, step):
        for req_id in step.finished_req_ids:
            self.sequences.pop(req_id, None)
        for new in step.scheduled_new_reqs:
            rng, params = torch.Generator(), new.sampling_params
            rng.seed() if params.seed is None else rng.manual_seed(params.seed)
            self.sequences[new.req_id] = Sequence(params, rng, list(new.prefill_token_ids))
        self.batch = list(step.num_scheduled_tokens)
        return None if self.batch else ModelRunnerOutput(req_ids=[])

    @torch.inference_mode()
    def sample_tokens(self, grammar):
        masks = {}
        if grammar:
            masks = dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=False))
        tokens, ids, values, ranks = [], [], [], []
        for req_id in self.batch:
            seq = self.sequences[req_id]
            out = self.model(torch.tensor([seq.pending]), past_key_values=seq.cache, logits_to_keep=1)
            logits = out.logits[0, -1]
            logprobs = logits.log_softmax(-1)
            for token, bias in (seq.params.logit_bias or {}).items():
                logits[token] += bias
            if req_id in masks:
                allowed = np.unpackbits(masks[req_id].view(np.uint8), bitorder="little")
                logits[torch.from_numpy(allowed[: len(logits)] == 0)] = -torch.inf
            if seq.params.top_k > 0:
                logits[logits < logits.topk(seq.params.top_k).values[-1]] = -torch.inf
            if seq.params.temperature == 0:
                token = int(logits.argmax())
            else:
                token = int((logits / seq.params.temperature).softmax(-1).multinomial(1, generator=seq.rng))
            seq.pending, seq.cache = [token], out.past_key_values
            row = [token, *logprobs.topk(TOP).indices.tolist()]
            tokens.append([token])
            ids.append(row)
            values.append(logprobs[row].numpy())
            ranks.append(int((logprobs >= logprobs[token]).sum()))
        return ModelRunnerOutput(
            req_ids=self.batch,
            sampled_token_ids=tokens,
            logprobs=LogprobsLists(np.array(ids), np.array(values), np.array(ranks)),
        )
