"""Pointing the Hugging Face libraries, already imported, at a stand-in for the Hub."""

import datasets
import huggingface_hub
from huggingface_hub import constants


def point_libraries_at(address, set_attribute):
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    set_attribute(constants, "ENDPOINT", address)
    set_attribute(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    set_attribute(huggingface_hub.hf_api.api, "endpoint", address)
    set_attribute(datasets.config, "HF_ENDPOINT", address)
    set_attribute(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    # This would ask another host for figures that nothing here reads.
    set_attribute(datasets.config, "USE_PARQUET_EXPORT", False)
