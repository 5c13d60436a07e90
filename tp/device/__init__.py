"""All that differs between CUDA, the CPU and the meta device, and every patch to a dependency.

The trainer and the sampler import it; it imports neither.
"""

import sys
import warnings

import torch

from tp.device import imports

# A GPU install has triton, and vLLM then fails where there is no driver, as on a login node. None hides a module.
if not torch.cuda.device_count():
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
# Megatron says this five times on each rank while it is imported, and tp uses neither.
warnings.filterwarnings("ignore", "(Transformer Engine and )?Apex (is|are) not installed")
imports.keep_sklearn_from_transformers()
# In torch 2.13.0, MKL chooses its kernels for exp, sqrt and the like at their first use. Where two threads get there
# together, as in 1 process of 50, one computes its share to four digits. One element takes one thread.
torch.ones(1).sqrt()
