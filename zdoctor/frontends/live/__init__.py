"""The live frontend: builds a Setup from a Trainer object instead of from source files.

Live objects are converted to interpreter values (`convert`, `sources`) and passed to the Lightning
or Transformers stub, so the same rules apply. `lightning` and `transformers` then correct the Setup
with what only the live objects show. `zdoctor.api.live` drives all of this.
"""
