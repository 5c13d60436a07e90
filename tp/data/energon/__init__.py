"""Large and multimodal data sets, as tar shards that megatron-energon reads.

The login node imports `config`, `folder`, `cooker` and `plugin`, so those import neither torch nor Energon.
"""
