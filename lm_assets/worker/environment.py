"""The environment variables that a worker starts with, unless the user has set them."""

ALLOCATOR = {
    # glibc otherwise hands each large tensor back to the kernel, and faults it in again a moment later.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    # With a separate arena, a stream could not reuse what other threads have freed.
    "MALLOC_ARENA_MAX": "1",
    # Its caches of small blocks otherwise pin the gaps between tensors apart, and the heap grows each step.
    # Transparent huge pages, which many kernels give only on request, spare page faults and TLB misses.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1",
}
# A trained head's gradient and logits are past the highest threshold that glibc allows.
FULL_TRAINING = {"MALLOC_MMAP_MAX_": "0"}
WORKER = ALLOCATOR | {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTORCH_ENABLE_MPS_FALLBACK": "1",  # What Apple's GPU lacks, such as `eigh`, runs on the CPU.
    "WANDB_ERROR_REPORTING": "false",
}
# A worker takes these after its imports, so jobs that differ only in them can share a template.
SET_AFTER_FORK = {
    "WORLD_SIZE",
    "RANK",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "LM_ASSETS_RENDEZVOUS",
    *FULL_TRAINING,
}
