from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker


class ReplacesItsCheckpoint(CPUWorker):
    """As a trainer might, between vLLM's reading of the checkpoint and the connector's."""

    def load_model(self, **options):
        super().load_model(**options)
        folder = Path(self.model_config.model)
        (folder / "next").replace(folder / "model.safetensors")
