"""vLLM engines, each in a process of its own, that a test can stop between two steps."""

import collections
import contextlib
import itertools
import logging
import multiprocessing
import os
import signal
import traceback

from waiting import until

SECRET = "the secret of these tests"
PAGE_TOKENS = 32

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.engine.core", "vllm.v1.worker.cpu_worker"]
)
_ids = itertools.count()


class _Host(logging.Handler):
    """Runs in the engine's process. It steps as vLLM's own loop does: only while there is work."""

    def __init__(self, arguments):
        from vllm import EngineArgs, LLMEngine

        super().__init__(logging.WARNING)
        self.engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        if arguments.get("pipeline_parallel_size", 1) > 1:
            # An eager CPU engine skips the warm-up, which makes the buffers between stages.
            self.engine.collective_rpc("execute_dummy_batch")
        self.is_held, self.outputs, self.warnings = False, {}, []
        self.scheduled = collections.Counter()
        logging.getLogger("vllm.peerlane").addHandler(self)
        schedule = self.scheduler.schedule

        def counted(*arguments, **options):
            output = schedule(*arguments, **options)
            for id, tokens in output.num_scheduled_tokens.items():
                self.scheduled[id.split("-")[0].split("_")[-1]] += tokens
            return output

        self.scheduler.schedule = counted

    def emit(self, record):
        self.warnings.append(record.getMessage())

    def serve(self, pipe):
        while True:
            is_busy = self.scheduler.has_requests() and not self.is_held
            if pipe.poll(0.001 if is_busy else None):
                name, arguments, options = pipe.recv()
                pipe.send(getattr(self, name)(*arguments, **options))
            elif is_busy:
                self.step()

    def step(self):
        self.outputs.update({it.request_id: it for it in self.engine.step() if it.finished})

    def hold(self, is_held):
        self.is_held = is_held

    def add(self, id, prompt, parameters, salt=None, adapter=None, **sampling):
        from vllm.lora.request import LoRARequest
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = SamplingParams(
            **{"temperature": 0, "ignore_eos": True, "max_tokens": 12, "logprobs": 0, **sampling},
            extra_args={"kv_transfer_params": parameters} if parameters else None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt = {"prompt_token_ids": prompt, **({"cache_salt": salt} if salt else {})}
        lora = adapter and LoRARequest(**adapter)
        self.engine.add_request(id, prompt, sampling, lora_request=lora)

    def abort(self, id):
        self.engine.abort_request([id])

    def take(self, id):
        if output := self.outputs.pop(id, None):
            first = output.outputs[0]
            decode_steps = sum(max(0, len(it.token_ids) - 1) for it in output.outputs)
            return Result(
                tokens=list(first.token_ids),
                logprobs=[it.logprob for step in first.logprobs or () for it in step.values()],
                computed=self.scheduled[id] - decode_steps,
                parameters=output.kv_transfer_params,
                reason=first.finish_reason,
            )

    def used_pages(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def is_idle(self):
        return not self.scheduler.has_requests() and self.used_pages() == 0

    def statuses(self):
        return [it.status.name for it in self.scheduler.requests.values()]

    def preempt_all(self):
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)

    def reload(self, path):
        self.engine.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})

    def apply(self, function):
        self.engine.apply_model(function)

    def apply_unannounced(self, function):
        """As a trainer in the engine's own process may."""
        function(self.engine.model_executor.driver_worker.get_model())

    def reset_prefix_cache(self):
        assert self.engine.reset_prefix_cache()

    def take_warnings(self):
        warnings, self.warnings = self.warnings, []
        return "\n".join(warnings)


# `computed` counts the prompt's tokens that the engine ran through its model.
Result = collections.namedtuple("Result", "tokens logprobs computed parameters reason")


def _run(pipe, arguments):
    os.setsid()
    try:
        host = _Host(arguments)
        pipe.send(None)
        host.serve(pipe)
    except (EOFError, ConnectionError):
        host.engine.engine_core.shutdown()
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Engine:
    """Has the methods of `_Host` too. It starts in the background."""

    def __init__(self, model, role=None, options=None, **arguments):
        arguments = {
            "model": str(model),
            "dtype": "float32",
            "skip_tokenizer_init": True,
            "enforce_eager": True,
            "max_model_len": 512,
            "max_num_batched_tokens": 128,
            "max_num_seqs": 16,
            "block_size": PAGE_TOKENS,
            "kv_cache_memory_bytes": 128 << 20,
            "gpu_memory_utilization": 0.05,
            "kv_transfer_config": role and transfer_config(role, options or {}),
            **arguments,
        }
        self._pipe, theirs = _processes.Pipe()
        self._process = _processes.Process(target=_run, args=(theirs, arguments))
        self._process.start()
        theirs.close()
        self._has_started = False

    def _reply(self):
        assert self._pipe.poll(600), "the engine does not answer"
        reply = self._pipe.recv()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def __getattr__(self, name):
        def call(*arguments, **options):
            if not self._has_started:
                self._reply()
                self._has_started = True
            self._pipe.send((name, arguments, options))
            return self._reply()

        return call

    def submit(self, prompt, parameters=None, **options):
        id = str(next(_ids))
        self.add(id, prompt, parameters, **options)
        return id

    def result(self, id):
        return until(lambda: self.take(id))

    def generate(self, prompt, parameters=None, **options):
        return self.result(self.submit(prompt, parameters, **options))

    def prefill(self, prompt, **options):
        """The parameters for a decoder."""
        result = self.generate(prompt, {"do_remote_decode": True}, max_tokens=1, **options)
        return result.parameters

    @contextlib.contextmanager
    def held(self):
        self.hold(True)
        try:
            yield
        finally:
            self.hold(False)

    def signal(self, number):
        """Reaches its ranks too."""
        os.killpg(self._process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.join()

    def close(self):
        self._pipe.close()
        self._process.join(60)
        if self._process.is_alive():
            self.kill()
            raise AssertionError("the engine did not shut down")


def transfer_config(role, options):
    from vllm.config import KVTransferConfig

    return KVTransferConfig(
        kv_connector="PeerlaneConnector",
        kv_connector_module_path="peerlane.vllm",
        kv_role=role,
        kv_connector_extra_config=options,
    )
