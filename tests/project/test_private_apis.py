"""Mull uses a few things that the hub's client and Numba do not promise to keep. These fail when one changes."""

import inspect

import numba
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.file_download import http_get, repo_folder_name
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target


def test_the_hubs_download_still_resumes_and_reports():
    assert {"url", "temp_file", "resume_size", "headers", "expected_size", "tqdm_class"} <= inspect.signature(
        http_get
    ).parameters.keys()


def test_the_hub_finds_a_file_in_the_folder_that_mull_names(tmp_path):
    snapshot = tmp_path / repo_folder_name(repo_id="a/b", repo_type="model") / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").touch()
    assert try_to_load_from_cache("a/b", "config.json", tmp_path, "0" * 40) == str(snapshot / "config.json")


def test_numba_still_keeps_a_kernels_cache_where_mull_puts_its_own():
    def twice(number):
        return 2 * number

    assert isinstance(numba.njit(cache=True)(twice)._cache, FunctionCache)
    assert callable(FunctionCache.load_overload) and callable(FunctionCache.save_overload)


def test_numba_still_names_the_processor_that_it_compiles_for():
    triple, processor, features = cpu_target.target_context.codegen().magic_tuple()
    assert triple and isinstance(processor, str) and isinstance(features, str)
    assert features == (numba.config.CPU_FEATURES or get_host_cpu_features())
