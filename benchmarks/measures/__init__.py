"""A file per measure. Each defines `run(contender, job, tokenizer)`, which a worker calls."""

# These start from an empty output folder. The rest read what one of these left there.
PREPARING = ("prepare", "memory")
