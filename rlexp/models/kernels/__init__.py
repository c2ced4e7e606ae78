"""rlexp's own kernels for x86 processors in fp32. docs/internals/speed.md says what each gives."""
