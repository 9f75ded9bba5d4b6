"""A vLLM platform with no device, whose worker is the puppet."""

from vllm.platforms.interface import Platform, PlatformEnum
from vllm.version import __version_tuple__ as release


class PuppetPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def manual_seed_all(cls, seed):
        pass

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        worker = "Worker"
        if release < (0, 13):
            worker = "OldWorker"
            vllm_config.cache_config.block_size = 16  # that release leaves it to the platform
        vllm_config.parallel_config.worker_cls = f"{__package__}.vllm_worker.{worker}"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.cache_config.enable_prefix_caching = False
