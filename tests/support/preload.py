"""What the fork server imports once, for every test process."""

import datasets  # noqa: F401
import hypothesis  # noqa: F401
import lightning  # noqa: F401
import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel  # noqa: F401
